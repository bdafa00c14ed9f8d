"""Variational Bayes for mixtures."""
