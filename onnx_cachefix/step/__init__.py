"""The step function: what its inputs mean, and how it is run, shrunk to one token and mapped over many."""
