"""Attention weights as arrays, alignments, figures and a viewer. Imports no JAX."""
