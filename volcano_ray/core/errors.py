"""Errors whose message is written for the user."""


class VolcanoError(Exception):
    """A fault that stops the whole command (exit status 1)."""


class InputError(VolcanoError, ValueError):
    """Wrong usage or input (exit status 2)."""


class SampleError(VolcanoError):
    """One question cannot be answered. In a batch it fails that row alone."""


class MethodError(SampleError):
    """A user's method raised an exception. The message has the user's lines of its traceback."""


class EmptyReply(SampleError):
    """An endpoint said nothing, as it does when it refuses."""


class NoScores(SampleError):
    """An endpoint gives no log-probabilities, so it cannot score continuations."""


class TemplateRefuses(SampleError):
    """A model's chat template raised an error, as some do at a system prompt."""


class TooLong(SampleError):
    """A prompt does not fit the model's context."""


def unsupported(what: str) -> InputError:
    return InputError(
        f"{what} is not supported by the engine. Try --backend transformers, or serve the model "
        "behind an OpenAI-compatible API and use --endpoint."
    )


def untrainable(what: str) -> InputError:
    return InputError(f"{what} cannot be trained: use LLaVA-1.5, SmolVLM or a Qwen-VL")


def missing_extra(what: str, extra: str) -> InputError:
    """The error for an optional dependency that is not installed.

    Names the packages themselves, which works however this one was installed.
    """
    from importlib.metadata import requires

    listed = (line.partition(";") for line in requires("volcano-ray") or ())
    packages = " ".join(f'"{name.strip()}"' for name, _, marker in listed if extra in marker)
    return InputError(f"{what} needs the `{extra}` extra: pip install {packages}")
