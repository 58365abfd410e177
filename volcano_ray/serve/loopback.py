"""Keeps a Serve replica's own gRPC port off the network when Ray itself is on loopback.

Serve opens it on all interfaces and has no setting for that, so this replaces its call.
"""

from typing import Any

import ray

from volcano_ray.serve.settings import is_loopback


def keep_port_local() -> None:
    """For a deployment's constructor, which runs before the port is opened."""
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    def add_local_port(server: Any, _: str) -> int:
        return add_port_to_grpc_server(server, f"{host}:0")

    if is_loopback(host := ray.util.get_node_ip_address()):
        replica.add_port_to_grpc_server = add_local_port
