"""Benchmarks: `tasks` has a module for each, and `scoring` has what they share."""
