"""Write the fixed graph for a runtime. Knows the records, and nothing about exporters."""
