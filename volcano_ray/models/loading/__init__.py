"""Finds and reads checkpoints: the hub, file formats, weights and adapters."""
