"""Exemplars and Gaussians as Avalanche plugins."""
