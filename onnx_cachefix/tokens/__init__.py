"""Turn what is left once attention is cut out into a function of any number of tokens."""
