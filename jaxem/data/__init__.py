"""`Data`, its validation and column names, and passes over its rows."""
