"""For an export that reads a whole text in each call."""
