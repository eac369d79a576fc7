"""The table of targets, with their passes, and the files that each writes."""
