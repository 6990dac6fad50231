"""What to run first on a new accelerator: its results against the CPU's, and its speed."""
