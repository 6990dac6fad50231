"""Corpora, tokenizers and batches. Imports NumPy, and no JAX."""
