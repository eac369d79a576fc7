"""Convert, tie and quantise weights."""
