"""Change how the weights are stored."""
