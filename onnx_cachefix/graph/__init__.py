"""Walk, build, fold and evaluate graphs. Knows nothing about caches."""
