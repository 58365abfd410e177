"""Benchmarks: each reads its published files into samples, and scores answers to them."""

SUMMARY_FORMAT = 1
