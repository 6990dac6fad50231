"""One module for each command, with `define_flags` and `run`. Only they read flags.

They import JAX inside `run`, so that `--help` and mistakes in flags are answered at once.
"""
