"""The front end for an export with no cache, which reads the whole text in each call."""
