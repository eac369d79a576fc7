"""How a fixed file is called. It is declared before any node is written, and stored in the file."""
