"""Runs a trained model on token ids: batching, teacher forcing, search and interventions."""
