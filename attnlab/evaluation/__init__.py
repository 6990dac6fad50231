"""Scores for a model's outputs."""
