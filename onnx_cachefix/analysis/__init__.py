"""Cut out each part of a step that mixes tokens, measure it, and confirm its record."""
