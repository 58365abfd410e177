"""A worker node on loopback, which `ray start --address` refuses to be: node.py ADDRESS CPUS."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    sizes = {"num_cpus": int(sys.argv[2]), "num_gpus": 0, "object_store_memory": 200 * 2**20}
    node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **ports, **sizes))
    print("--block", flush=True)
    signal.pause()
