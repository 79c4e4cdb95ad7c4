"""The cases of ``device_cases.py``, whose device cannot share a process with others."""

import subprocess
import sys
from pathlib import Path


def test_everything_gives_the_results_of_the_cpu_on_a_second_device():
    cases = Path(__file__).with_name("device_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", cases]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
