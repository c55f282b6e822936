"""Makes a tiny model of any family, with the transformers of the environment."""
