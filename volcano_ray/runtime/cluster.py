"""Joins the user's Ray cluster, or starts a private one that stays on this machine."""

import json
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.core.settings import home_folder
from volcano_ray.runtime import private_ray

# At Ray's own 15, workers starve beside any other work.
_FOR_WORKERS = {"RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0")}  # noqa: SIM112


def connect(pool: str | None = None) -> bool:
    """Joins the user's Ray cluster, or starts a private one.

    Call it before making a Dataset, which would start Ray with Ray's own defaults.
    With `pool`, it joins the Ray of that `serve`. Gives whether it started a private Ray.
    """
    if _is_connected():
        return False
    if pool and (private := _advertisement(pool)):
        os.environ.update(private_ray.STAY_LOCAL | private)
    is_joining = has_cluster()
    if pool and not is_joining:
        raise InputError(f"there is no pool named {pool!r}: start one with `volcano-ray serve`")
    # Otherwise every Ray Data actor brings a false alarm about its arguments onto the terminal.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    private_ray.clear_leftovers()
    if not is_joining:
        private_ray.start(_FOR_WORKERS)
        return True
    import ray

    try:
        workers = {"env_vars": _FOR_WORKERS}
        ray.init(logging_level=logging.WARNING, log_to_driver=False, runtime_env=workers)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise VolcanoError(f"cannot join the Ray cluster: {error}") from error
    return False


@contextmanager
def advertised(pool: str) -> Iterator[None]:
    """Lets this user's other commands join the private Ray. The file holds its token."""
    import ray

    if _advertisement(pool):
        raise InputError(f"a pool named {pool!r} is running: choose another --name")
    joining = {name: os.environ[name] for name in private_ray.TOKEN_VARIABLES if name in os.environ}
    joining["RAY_ADDRESS"] = str(ray.get_runtime_context().gcs_address)
    path = _pool_file(pool)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(json.dumps(joining))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _advertisement(pool: str) -> dict[str, str] | None:
    try:
        joining = json.loads(_pool_file(pool).read_text())
    except OSError, ValueError:
        return None
    return joining if _is_listening(joining["RAY_ADDRESS"]) else None


def _pool_file(pool: str) -> Path:
    return home_folder() / "pools" / f"{pool}.json"


def has_cluster() -> bool:
    """Whether there is a Ray to join, or this process is in one."""
    if _is_connected():
        return True
    if address := os.environ.get("RAY_ADDRESS"):
        if "://" in address:
            raise InputError(
                f"RAY_ADDRESS is {address}, and Ray Data cannot run through that. Use `ray job "
                "submit`, the head's HOST:6379, or RAY_ADDRESS=local."
            )
        return address != "local"
    # `ray start` leaves its address in this file, and it stays there if the head is killed.
    record = private_ray.ray_folder() / "ray_current_cluster"
    return os.access(record, os.R_OK) and _is_listening(record.read_text().strip())


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except OSError, ValueError:
        return False
    return True
