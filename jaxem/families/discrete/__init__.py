"""Families whose parameters are probabilities of categories."""
