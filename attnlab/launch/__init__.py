"""Runs a config on a TPU VM, through gcloud. docs/clusters.md is the manual."""
