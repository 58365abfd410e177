"""Keeps a Serve replica's own gRPC port off the network when Ray itself is on loopback."""

import ray

from volcano_ray.runtime import ray_internals
from volcano_ray.serve.settings import is_loopback


def keep_port_local() -> None:
    """Has this replica bind its gRPC port to loopback, if Ray itself is there.

    For a deployment's constructor, which runs before the port is opened.
    """
    if is_loopback(host := ray.util.get_node_ip_address()):
        ray_internals.bind_serve_replica_to(host)
