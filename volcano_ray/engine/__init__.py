"""The local Generator: continuous batching over a prefix tree of cached keys and values."""
