"""Explain every part of a step that could be frozen state. What is not explained is refused."""
