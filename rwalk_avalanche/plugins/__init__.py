"""The adapters to Avalanche: regularisers, replay, metrics, batches from memory."""

from .._stored.paths import finder

__getattr__ = finder(__name__)
