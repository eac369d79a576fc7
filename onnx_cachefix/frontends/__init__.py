"""A front end for each form of a source. Each makes a `Step`, and knows nothing about attention."""
