"""The default search for the global maximum, given only a PRNG key."""
