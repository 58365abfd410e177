"""Which nodes a cluster's autoscaler may start. Ray has no call that says."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from volcano_ray.core.errors import InputError

GPUS_VARIABLE, TRAINING_VARIABLE = "VOLCANO_RAY_MAX_GPUS", "VOLCANO_RAY_TRAINING_GPUS"
TRAINING = "training"  # a resource, one for each GPU of the nodes that are kept for `train`
_MOST_NODES = 1000  # stands for no limit
Group = tuple[int, Mapping[str, float]]  # how many nodes at most, and each one's resources


def node_groups() -> list[Group]:
    """The kinds of node that the autoscaler may run.

    Empty with no autoscaler, or with one that cannot be seen from here, as KubeRay's.
    """
    told = [
        (_number(variable), {"CPU": 1, "GPU": 1} | marks)
        for variable, marks in ((GPUS_VARIABLE, {}), (TRAINING_VARIABLE, {TRAINING: 1}))
        if os.environ.get(variable)
    ]
    if told:
        return list(told)
    config = _launcher_config()
    most, groups = config.get("max_workers", _MOST_NODES), []
    for name, kind in config.get("available_node_types", {}).items():
        workers = min(kind.get("max_workers", most), most)
        groups.append((workers + (name == config.get("head_node_type")), kind.get("resources", {})))
    return [group for group in groups if group[0]]


def _number(variable: str) -> int:
    if not (value := os.environ[variable]).isdecimal():
        raise InputError(f"{variable} must be a number, not {value!r}")
    return int(value)


def _launcher_config() -> dict[str, Any]:
    """The file that the head's monitor was started with. Jobs run on the head."""
    import psutil
    import ray
    import yaml

    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or ()
        for option, _, file in (argument.partition("=") for argument in arguments):
            if option == "--autoscaling-config" and ours in arguments:
                return yaml.safe_load(Path(process.cwd(), os.path.expanduser(file)).read_text())
    return {}
