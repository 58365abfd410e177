"""Reads users' files, of any size."""
