"""Greedy search, sampling and beam search over a step function. This package knows no model."""
