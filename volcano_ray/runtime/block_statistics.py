"""Keeps Ray Data from remembering every block, which would grow the driver without end.

It has no setting for that, so this reaches into its operators.
"""

from typing import Any

from ray.data._internal.execution.execution_callback import ExecutionCallback

_MOST_KEPT = 1000


class ForgetOldBlocks(ExecutionCallback):
    def on_execution_step(self, executor: Any) -> None:
        for operator in executor._topology:
            del getattr(operator, "_output_blocks_stats", [])[_MOST_KEPT:]
