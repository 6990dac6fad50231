"""Converts a trained language model to another mixer, and measures what it has lost."""
