"""Column reading, grouping by cluster or factor, and the layout of rows in chunks."""
