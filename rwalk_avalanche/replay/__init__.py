"""Choosing samples to remember, keeping them, and mixing them into training."""

from .._released_paths import finder

__getattr__ = finder(__name__)
