"""Recognise, by running them, the pieces that a runtime has one operator for."""
