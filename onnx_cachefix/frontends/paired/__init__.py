"""For a source whose states are inputs, each paired with an output."""
