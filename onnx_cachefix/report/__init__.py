"""What a run reports: its schema, how it is filled in, and its text."""
