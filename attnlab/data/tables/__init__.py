"""Tables: each format becomes rows of cells, and `columns` finds the pair in them."""
