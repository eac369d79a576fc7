"""Compare a fixed file with its source."""
