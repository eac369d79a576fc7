"""One front end for each form of source. Each makes a step of it, with witnesses."""
