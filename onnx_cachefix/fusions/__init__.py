"""Recognise norms, rotary embeddings and parallel projections in the one-token step."""
