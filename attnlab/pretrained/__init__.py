"""Pretrained T5-family models as workdirs that run on our own Transformer."""
