"""Joins the user's Ray cluster, or starts a private one that stays on this machine."""

from __future__ import annotations

import atexit
import logging
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
from pathlib import Path

from volcano_ray.errors import InputError, VolcanoError

# Each stops one of Ray's calls to an outside address.
_STAY_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, and no route probe towards 8.8.8.8
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
}


def connect() -> None:
    """Call it before making a Dataset, which would start Ray with Ray's own defaults."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    has_cluster = _has_cluster()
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
    try:
        host, _, port = record.read_text().strip().rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return False
    return True


def _start_embedded() -> None:
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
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
