"""Reads question files into samples."""
