"""The parts of a model that let tokens meet."""
