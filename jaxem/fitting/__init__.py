"""The fitting loop, with its initialisation, search, backends and results."""
