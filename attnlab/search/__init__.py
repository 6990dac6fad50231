"""Greedy search, sampling and beam search over a step function. It knows no model."""
