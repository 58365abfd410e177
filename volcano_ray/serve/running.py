"""Starts the service, and takes it down again."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.core.settings import ModelSettings
from volcano_ray.runtime import cluster
from volcano_ray.serve.modes import Modes
from volcano_ray.serve.settings import API_KEY_VARIABLE, ServeSettings, is_loopback

# At Serve's own pace, its bookkeeping takes a good part of a laptop's core from the model.
_CALMER = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}
_QUIET = {"log_level": "ERROR"}


class Service(NamedTuple):
    model: ModelSettings
    url: str
    metrics_url: str


@contextmanager
def serving(
    name: str,
    host: str,
    port: int,
    key: str | None,
    model: ModelSettings,
    modes: Modes,
    settings: ServeSettings,
) -> Iterator[Service]:
    key = key and key.strip()
    if not key and not is_loopback(host):
        raise InputError(f"--host {host} is open to other machines: set {API_KEY_VARIABLE} first")
    if not re.fullmatch(r"[\w-]+", name):
        raise InputError("--name takes letters, digits, - and _")
    for variable, value in _CALMER.items():
        os.environ.setdefault(variable, value)
    is_embedded = cluster.connect()
    import ray
    from ray import serve

    from volcano_ray.serve.app import application, plan

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    pool = plan(model, settings)
    if serve.status().proxies:
        raise InputError("Ray Serve already runs on this cluster: end it, or run `serve shutdown`")
    _check_free(host, port)
    with cluster.advertised(name) if is_embedded else nullcontext():
        try:
            try:
                serve.start("HeadOnly", {"host": host, "port": port}, logging_config=_QUIET)
                serve.run(application(pool, modes, settings, key), name=name)
            except (RuntimeError, ray.exceptions.RayError) as error:
                raise _cause("\n".join([str(error), *_complaints(name)])) from error
            node = next(n for n in ray.nodes() if "node:__internal_head__" in n["Resources"])
            metrics = _url(node["NodeManagerAddress"], node["MetricsExportPort"])
            yield Service(pool.model, _url(host, port), f"{metrics}/metrics")
        finally:
            if not is_embedded:  # a private Ray ends with this process
                serve.shutdown()


def _check_free(host: str, port: int) -> None:
    """Raises if the port is taken.

    Serve would share a port that another server of this user has, and split its requests.
    """
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error


def _complaints(name: str) -> list[str]:
    """Each deployment's own message. Serve's error only names those that failed."""
    from ray import serve

    application = serve.status().applications.get(name)
    return [each.message for each in application.deployments.values()] if application else []


def _cause(failure: str) -> VolcanoError:
    """Recovers our error from Serve's, which has it only as the text of a traceback."""
    if ours := re.findall(r"volcano_ray\.core\.errors\.InputError: (.*)", failure):
        return InputError(ours[-1])
    return VolcanoError(f"the service did not start. {failure}")


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
