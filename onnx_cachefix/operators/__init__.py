"""One row for each operator: what it does to axes, how it is mapped over tokens, and how it converts or expands."""
