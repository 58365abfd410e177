"""A program that waits for its standard input to close, and then ends a private Ray's processes.

Ray's own clean-up misses some of them when the driver is killed. They are known by a variable in
their environment, whose name and value are the arguments.
"""

import sys
from contextlib import suppress


def reap(name: str, value: str) -> None:
    import psutil

    found = True
    while found:  # one may have started another meanwhile
        found = False
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(name) == value:
                    process.kill()
                    found = True


if __name__ == "__main__":
    sys.stdin.read()
    reap(*sys.argv[1:])
