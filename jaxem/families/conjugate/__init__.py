"""Conjugate distributions over the parameters of a family, for variational Bayes."""
