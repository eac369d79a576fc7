"""Find each mixture of experts by its shape, confirm it by running it, and put an Op in its place."""
