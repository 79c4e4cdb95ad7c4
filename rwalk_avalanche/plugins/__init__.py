"""Avalanche plugins: the regularisers, the loss mask and batches from memory."""

from .._released_paths import finder

__getattr__ = finder(__name__)
