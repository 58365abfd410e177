"""Each of these fails when a library changes something private that we rely on."""

import inspect
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from torch.nn import functional

from tests.support.processes import python
from volcano_ray.engine.kernels.cpu import onednn
from volcano_ray.runtime import ray_internals


def test_ray_s_key_value_store_takes_our_arguments():
    store = ray_internals.key_value_store("job")
    for call in (store.get, store.delete, store.list):
        inspect.signature(call).bind("name")
    inspect.signature(store.put).bind("name", "value", overwrite=False)


def test_ray_data_keeps_block_statistics_where_we_trim_them():
    from ray.data._internal.execution.operators.map_operator import MapOperator
    from ray.data._internal.execution.streaming_executor import StreamingExecutor

    assert "_output_blocks_stats.extend(" in inspect.getsource(MapOperator)
    assert ".on_execution_step(self)" in inspect.getsource(StreamingExecutor)
    assert "self._topology" in inspect.getsource(StreamingExecutor)
    operator = SimpleNamespace(_output_blocks_stats=[0] * 5000)
    ray_internals.block_statistics_limiter()().on_execution_step(Mock(_topology=[operator]))
    assert len(operator._output_blocks_stats) == 1000


def test_ray_data_says_whether_its_reader_waits():
    from ray.data._internal.execution import streaming_executor, streaming_executor_state

    assert "_, state = self._output_node" in inspect.getsource(streaming_executor)
    assert isinstance(streaming_executor_state.OpState.num_waiting_consumers, property)


def test_ray_knows_the_node_s_memory():
    assert 2**30 < ray_internals.node_memory() <= psutil.virtual_memory().total


def test_ray_init_reads_what_we_replace(monkeypatch):
    from ray._private import ray_constants, services, worker

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    listen = worker.listen_error_messages
    with ray_internals.local_and_quiet():
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert worker.listen_error_messages is not listen
    assert worker.listen_error_messages is listen
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)
    assert "target=listen_error_messages" in inspect.getsource(worker.connect)


def test_a_serve_replica_opens_its_port_by_the_call_that_we_replace(monkeypatch):
    from ray.serve._private import replica

    assert "add_port_to_grpc_server(" in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    ray_internals.bind_serve_replica_to("127.0.0.1")
    replica.add_port_to_grpc_server(server := Mock(), "[::]:0")
    server.add_insecure_port.assert_called_once_with("127.0.0.1:0")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
def test_torch_s_packed_products_equal_the_plain_one():
    draw = torch.Generator().manual_seed(0)
    rows, weight, bias = (torch.randn(size, generator=draw) for size in ((5, 32), (48, 32), (48,)))
    expected = functional.linear(rows, weight, bias)
    torch.testing.assert_close(onednn.linear(weight, bias)(rows), expected)


DEEPSPEED_CHECKS = """
import inspect, deepspeed
from deepspeed.comm.torch import build_shm_op
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
assert "__compatible_ops__" in inspect.getsource(build_shm_op)
assert "self.raise_error_at_min_scale" in inspect.getsource(DynamicLossScaler.update_scale)
for name in ("zero_pp_rank_", "param_shapes=", "dp_world_size="):
    assert name in inspect.getsource(deepspeed.DeepSpeedEngine)
"""


def test_deepspeed_has_the_switches_and_file_names_that_we_rely_on():
    """In a process of its own, since importing DeepSpeed changes torch."""
    python("-c", DEEPSPEED_CHECKS, DS_ACCELERATOR="cpu")
