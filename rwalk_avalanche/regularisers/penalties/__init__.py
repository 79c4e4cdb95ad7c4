"""Quadratic penalties: their values and gradients, diagonal or Kronecker-factored."""
