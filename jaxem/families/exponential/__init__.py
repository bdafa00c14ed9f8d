"""The exponential, gamma and Poisson families."""
