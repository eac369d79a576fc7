"""The front end for an export whose past comes back longer, perhaps in an If beside a branch with no past."""
