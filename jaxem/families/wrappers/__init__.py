"""Families that are built on another family."""
