"""Find, measure and confirm each layer of self-attention."""
