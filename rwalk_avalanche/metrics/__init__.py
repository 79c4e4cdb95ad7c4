"""Average accuracy, forgetting and intransigence, and their logging."""

from .._released_paths import finder

__getattr__ = finder(__name__)
