"""Settings, presets and their checks. Imports no JAX."""
