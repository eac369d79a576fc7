"""The pieces of a step that stay whole until a target lowers them."""
