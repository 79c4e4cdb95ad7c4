"""What importing every public name adds to importing Avalanche, in new processes."""

import statistics
import subprocess
import sys

from benchmarks.speed.timing import parser, save

CODE = """
from time import perf_counter
start = perf_counter()
import avalanche.training
middle = perf_counter()
from rwalk_avalanche import *
print(100 * (perf_counter() - middle) / (middle - start))
"""

args = parser(__doc__).parse_args()
command = [sys.executable, "-W", "ignore", "-c", CODE]
shares = [float(subprocess.check_output(command)) for _ in range(3)]
save(args.out, "import_time", {"added_percent": statistics.median(shares)})
