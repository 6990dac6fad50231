"""Runs a config on a TPU VM, through gcloud. docs/tpu.md is the manual."""
