"""Estimating the Fisher from samples: its diagonal, or its Kronecker factors."""
