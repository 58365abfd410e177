"""Work that needs the driver's disks, and should not take its memory."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from volcano_ray.core.errors import VolcanoError
from volcano_ray.runtime.cluster import connect
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import this_node


def beside_the_driver[Result](work: Callable[[], Result]) -> Future[Result]:
    """Starts `work` outside the driver's process.

    In a Ray task on this node, with this one's keys. It books no CPU, as none may be free.
    """
    connect()
    import ray

    outcome: Future[Result] = Future()

    def finish(task: Future[Result | VolcanoError]) -> None:
        if failure := task.exception():
            outcome.set_exception(VolcanoError(f"Ray stopped the run. {failure}"))
        elif isinstance(result := task.result(), VolcanoError):
            outcome.set_exception(result)
        else:
            outcome.set_result(result)

    task: Any = ray.remote(num_cpus=0, label_selector=this_node())(_attempt)
    task.remote(work, Keys()).future().add_done_callback(finish)
    return outcome


def _attempt[Result](work: Callable[[], Result], keys: Keys) -> Result | VolcanoError:
    keys.install()
    try:
        return work()
    except VolcanoError as error:  # Ray would wrap it in a traceback
        return error
