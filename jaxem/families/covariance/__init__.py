"""Covariance structures, and the matrix algebra that they compute with."""
