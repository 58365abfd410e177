"""Decides what runs in each step: sequence groups, the prefix tree and the batch plan."""
