"""Kleinberg's "An overtraining-resistant stochastic modeling method" (1996), as he states it."""
