"""Errors whose message is written for the user."""


class VolcanoError(Exception):
    """A fault that stops the whole command (exit status 1)."""


class InputError(VolcanoError, ValueError):
    """Wrong usage or input (exit status 2)."""


class SampleError(VolcanoError):
    """One question cannot be answered. In a batch it fails that row alone."""


class EmptyReply(SampleError):
    """An endpoint said nothing, as it does when it refuses."""


class TooLong(SampleError):
    """A prompt does not fit the model's context."""


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f'{what} needs the `{extra}` extra. In the checkout: pip install ".[{extra}]"'
    )
