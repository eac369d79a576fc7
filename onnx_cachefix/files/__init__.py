"""Read a model from disk, and put one in place."""
