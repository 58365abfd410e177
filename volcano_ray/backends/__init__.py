"""Generators other than the engine: an OpenAI-compatible endpoint, with its keys and cache."""
