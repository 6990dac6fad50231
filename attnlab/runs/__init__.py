"""The workdir: its files, its checkpoints and its format."""
