"""The front end for an export whose state is frozen into constants."""
