"""Errors whose message is written for the user."""


class VolcanoError(Exception):
    """A fault that stops the whole command (exit status 1)."""


class InputError(VolcanoError, ValueError):
    """Wrong usage or input (exit status 2)."""


class SampleError(VolcanoError):
    """One question cannot be answered. In a batch it fails that row alone."""
