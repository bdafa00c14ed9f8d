"""The `Model` protocol, and how public functions call it."""
