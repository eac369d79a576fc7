"""Compare a fixed model with its source and its witnesses, and report on both."""
