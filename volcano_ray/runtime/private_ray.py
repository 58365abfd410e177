"""A Ray of our own, which stays on this machine and ends with this process."""

import atexit
import logging
import os
import secrets
import site
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from volcano_ray.core.errors import VolcanoError
from volcano_ray.data.scratch import Scratch, hold, remove_abandoned
from volcano_ray.runtime import ray_internals, reaper

# Each stops one of Ray's calls to an outside address.
STAY_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, and no route probe towards 8.8.8.8
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
}
TOKEN_VARIABLES = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}
# Ray's processes poll. On a few cores, each of their turns stalls the engine.
_CALM = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_event_stats": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",  # for an autoscaler
    "LOG_NAME_UPDATE_INTERVAL_S": "60",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # the node's load, for a dashboard
}
# On a busy machine, Ray would take a slow process for a dead one.
_PATIENT = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "600",
    "RAY_gcs_server_port_wait_time_s": "600",
    "RAY_raylet_start_wait_time_s": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "100",
}
_TRIES = 5  # some of its limits cannot be set
_MARK = "VOLCANO_RAY_PRIVATE"


def ray_folder() -> Path:
    """Where Ray keeps its logs and sockets."""
    default = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    return Path(os.environ.get("RAY_TMPDIR", default), "ray")


def clear_leftovers() -> None:
    """Deletes killed commands' temporary folders, and the logs of private Rays that have ended."""
    remove_abandoned()
    remove_abandoned(ray_folder(), "session_2*")


def start(worker_variables: Mapping[str, str]) -> None:
    """Starts Ray and connects to it. Its workers get `worker_variables` in their environment."""
    os.environ.update(STAY_LOCAL)
    for name, value in (_CALM | _PATIENT).items():
        os.environ.setdefault(name, value)
    if not TOKEN_VARIABLES & os.environ.keys():
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # so that Ray writes none to a home
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # for `pip install --user`
    import ray

    # Ray's head asks the clouds' metadata addresses unless this file is in its home. It gets a
    # home of its own, and the workers get the user's back.
    scratch = Scratch()
    (scratch.folder / "ray_bootstrap_config.yaml").write_text("{}")
    workers = {"env_vars": {"HOME": os.path.expanduser("~"), **worker_variables}}
    for tries_left in reversed(range(_TRIES)):
        mark = secrets.token_hex(8)
        guard = _start_reaper(mark)
        try:
            # Without the last, a process that changes its title writes over its environment.
            variables = {"HOME": str(scratch.folder), _MARK: mark, "SPT_NOENV": "1"}
            with _environment(variables), ray_internals.local_and_quiet():
                started: Any = ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.CRITICAL,
                    log_to_driver=False,
                    runtime_env=workers,
                )
            break
        except Exception as error:  # Ray raises that very class
            ray.shutdown()
            guard.communicate()
            cause = str(error).strip().partition("\n")[0]
            if not tries_left or not _is_time_out(error):
                raise VolcanoError(f"cannot start Ray: {cause}") from error
            logging.getLogger(__name__).warning("Ray is slow to start. Trying again.")
    session = Path(started["session_dir"])
    hold(session)  # its logs stay until the next run
    atexit.register(_stop, guard, scratch)
    _end_with_ray(mark, session / "logs")


def _is_time_out(error: Exception) -> bool:
    return isinstance(error, TimeoutError) or "timed out" in str(error).lower()


def _stop(guard: subprocess.Popen[bytes], _: Scratch) -> None:
    sys.modules["ray"].shutdown()
    guard.communicate()


def _start_reaper(mark: str) -> subprocess.Popen[bytes]:
    command, quiet = [sys.executable, "-P", reaper.__file__, _MARK, mark], subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _end_with_ray(mark: str, logs: Path) -> None:
    """Exits with one line if Ray dies. Ray would hang for a minute, or abort with a long page."""
    import psutil
    import ray

    node, saying = ray.get_runtime_context().get_node_id(), threading.Lock()

    def watch(process: int, name: str) -> None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
        if ray.is_initialized() and ray.get_runtime_context().get_node_id() == node:
            saying.acquire()
            start = "\r\x1b[K\x1b[?25h" if os.isatty(2) else ""  # over a progress bar
            said = f"Ray's {name} has died. What was saved is kept. Ray's logs are in {logs}"
            os.write(2, f"{start}error: {said}\n".encode())
            os._exit(1)

    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() in ("gcs_server", "raylet") and child.environ().get(_MARK) == mark:
                threading.Thread(target=watch, args=(child.pid, child.name()), daemon=True).start()
