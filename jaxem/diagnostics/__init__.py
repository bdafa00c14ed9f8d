"""Checks on a model and a fit, written once against the `Model` protocol."""
