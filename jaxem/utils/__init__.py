"""Pytree classes and control flow."""
