"""Every use of Ray's private API. pyproject.toml bounds Ray's version for its sake.

Ray is imported inside each function, since it reads its environment variables on import.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

_MOST_BLOCK_STATISTICS = 1000
_REST_SECONDS = 0.1


def key_value_store(namespace: str) -> SimpleNamespace:
    """The `get`, `put`, `delete` and `list` of one namespace in the head node's store."""
    from ray.experimental import internal_kv

    return SimpleNamespace(
        get=partial(internal_kv._internal_kv_get, namespace=namespace),
        put=partial(internal_kv._internal_kv_put, namespace=namespace),
        delete=partial(internal_kv._internal_kv_del, namespace=namespace),
        list=partial(internal_kv._internal_kv_list, namespace=namespace),
    )


@cache
def block_statistics_limiter() -> type[Any]:
    """A Ray Data callback that drops blocks' statistics, which would fill the driver's memory."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class LimitBlockStatistics(ExecutionCallback):
        def on_execution_step(self, executor: Any) -> None:
            for operator in executor._topology:
                del getattr(operator, "_output_blocks_stats", [])[_MOST_BLOCK_STATISTICS:]

    return LimitBlockStatistics


@cache
def executor_pacer() -> type[Any]:
    """A Ray Data callback that rests the executor, which spins while its output is held back."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class PaceExecutor(ExecutionCallback):
        def on_execution_step(self, executor: Any) -> None:
            if not executor._output_node[1].num_waiting_consumers:
                time.sleep(_REST_SECONDS)

    return PaceExecutor


@contextmanager
def local_and_quiet() -> Iterator[None]:
    """Around `ray.init`: the new Ray stays on loopback, and prints no notices of its own.

    It would print each death of a process, also at Ctrl-C, before our own word on it.
    """
    from ray._private import ray_constants, worker

    ray_constants.ENABLE_RAY_CLUSTER = False  # read on import, which the user may have done
    listen, worker.listen_error_messages = worker.listen_error_messages, lambda *_: None
    try:
        yield
    finally:
        worker.listen_error_messages = listen


def node_memory() -> int:
    """In bytes: the machine's, or its container's limit."""
    from ray._common.utils import get_system_memory

    return get_system_memory()


def bind_serve_replica_to(host: str) -> None:
    """Has this process's Serve replica open its gRPC port on `host`, not on all interfaces."""
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, f"{host}:0")
