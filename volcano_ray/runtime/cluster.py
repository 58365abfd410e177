"""Joins the user's Ray cluster, or starts a private one that stays on this machine."""

import atexit
import json
import logging
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from volcano_ray.errors import InputError, VolcanoError
from volcano_ray.settings import home_folder

# Each stops one of Ray's calls to an outside address.
_STAY_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, and no route probe towards 8.8.8.8
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
}
# Ray's processes poll. On a few cores, each of their turns stalls the engine.
_CALM = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_event_stats": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",  # for an autoscaler
    "LOG_NAME_UPDATE_INTERVAL_S": "60",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # the node's load, for a dashboard
}
_TOKEN_VARIABLES = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}


def connect(pool: str | None = None) -> bool:
    """Call it before making a Dataset, which would start Ray with Ray's own defaults.

    With `pool`, it joins the Ray of that `serve`. Gives whether it started a private Ray.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return False
    if pool and (private := _advertisement(pool)):
        os.environ.update(_STAY_LOCAL | private)
    has_cluster = _has_cluster()
    if pool and not has_cluster:
        raise InputError(f"there is no pool named {pool!r}: start one with `volcano-ray serve`")
    if not has_cluster:
        os.environ.update(_STAY_LOCAL)
    import ray

    # Otherwise every Ray Data actor brings a false alarm about its arguments onto the terminal.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if has_cluster:
        try:
            ray.init(logging_level=logging.WARNING, log_to_driver=False)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise VolcanoError(f"cannot join the Ray cluster: {error}") from error
    else:
        _start_embedded()
    return not has_cluster


@contextmanager
def advertised(pool: str) -> Iterator[None]:
    """Lets this user's other commands join the private Ray. The file holds its token."""
    import ray

    if _advertisement(pool):
        raise InputError(f"a pool named {pool!r} is running: choose another --name")
    joining = {name: os.environ[name] for name in _TOKEN_VARIABLES if name in os.environ}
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


def _has_cluster() -> bool:
    if address := os.environ.get("RAY_ADDRESS"):
        if "://" in address:
            raise InputError(
                f"RAY_ADDRESS is {address}, and Ray Data cannot run through that. Use `ray job "
                "submit`, the head's HOST:6379, or RAY_ADDRESS=local."
            )
        return address != "local"
    # `ray start` leaves its address in this file, and it stays there if the head is killed.
    linux_default = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    record = Path(os.environ.get("RAY_TMPDIR", linux_default), "ray", "ray_current_cluster")
    return os.access(record, os.R_OK) and _is_listening(record.read_text().strip())


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except OSError, ValueError:
        return False
    return True


def _start_embedded() -> None:
    for name, value in _CALM.items():
        os.environ.setdefault(name, value)
    if not _TOKEN_VARIABLES & os.environ.keys():
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # so that Ray writes none to a home
    import ray
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # read on import, which the user may have done
    # Ray's head asks the clouds' metadata addresses unless this file is in its home. It gets a
    # home of its own, and the workers get the user's back.
    home = os.path.expanduser("~")
    head_home = tempfile.mkdtemp(prefix="volcano-ray-")
    atexit.register(shutil.rmtree, head_home, ignore_errors=True)
    atexit.register(ray.shutdown)  # runs first
    Path(head_home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # for `pip install --user`
    os.environ["HOME"] = head_home
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": home}},
        )
    finally:
        os.environ["HOME"] = home
