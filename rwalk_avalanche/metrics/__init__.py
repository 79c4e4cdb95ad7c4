"""Average accuracy, forgetting and intransigence. Nothing here imports Avalanche."""

from .._stored.paths import finder

__getattr__ = finder(__name__)
