"""Decides what runs in each step: jobs, the prefix tree and the batch plan."""
