"""Families that a user defines by functions of one component's parameters."""
