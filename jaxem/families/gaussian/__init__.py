"""The Gaussian and Student t families."""
