"""The sizes past which ``rwalk-bench`` refuses at once."""

MAX_VALUES = 2**30  # in the data, in a batch, and in the first layer: 4 GiB as float32
MAX_CLASSES = 50_000
MAX_TASKS = 1_000
MAX_STEPS = 10**8  # a task
MAX_BATCH_SIZE = 2**20
MAX_REPEATS = 100_000
MAX_POOL = 10**8  # exemplars times their repeats


def check_limit(what: str, size: int, limit: int) -> None:
    """Refuse a ``size`` over ``limit``. ``what`` has ``{}`` where the size goes."""
    if size > limit:
        sized = what.replace("{}", f"{size:,}")
        raise ValueError(f"{sized}, and the limit is {limit:,}")
