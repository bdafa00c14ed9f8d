"""Families that are defined by a log-density, and whose M-step takes Newton steps."""
