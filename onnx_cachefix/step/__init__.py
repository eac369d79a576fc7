"""Recover the step function that the export froze. Knows nothing about attention."""
