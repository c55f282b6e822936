"""Programs that run in an inherited Python. They need only its standard library."""
