"""Answers a job of one block in a child process. It has nothing to share out, so needs no Ray."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from volcano_ray.batch.blocks import Block
from volcano_ray.batch.saving import Destination, Report, Saver
from volcano_ray.core.errors import VolcanoError
from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.replica import load_long_lived


def answer_alone(
    block: Block, model: ModelSettings, method: MethodSettings, destination: Destination
) -> Report | None:
    """Answers one block in a child process.

    None if the child died, so that Ray can find the row that killed it.
    """
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        assert child.stdin and child.stdout  # noqa: PT018
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            pickle.dump((block, model, method, destination), child.stdin)
            child.stdin.flush()
            if isinstance(report := pickle.load(child.stdout), VolcanoError):
                raise report
            return report
    return None


def _answer() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent says what happened
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    block, model, method, destination = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    result: Report | VolcanoError
    try:
        saver, replica = Saver(destination), load_long_lived(model)
        outcomes = replica.answer_samples(list(block.samples.values()), method)
        result = asyncio.run(saver.report(block, replica, outcomes))
    except VolcanoError as error:
        result = error
    pickle.dump(result, to_parent)
    to_parent.flush()
    os._exit(0)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _answer()
