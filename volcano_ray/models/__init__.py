"""Checkpoint formats, prompt templates and image preprocessing, with one adapter per family."""
