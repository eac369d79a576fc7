"""Find each attention layer, describe it in a record, and cut it out."""
