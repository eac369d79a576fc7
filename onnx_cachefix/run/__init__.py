"""How a fixed model is called, and the classes that call it."""
