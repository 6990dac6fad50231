"""Trained parameters at work on token ids: teacher forcing, search and interventions."""
