"""How a Ray actor loads its replica, for batch jobs and for `serve` alike."""

from dataclasses import dataclass, replace

from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.replica import Replica, load_long_lived
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.ledger import Ledger
from volcano_ray.runtime.nodes import SharedPaths


def physical_threads(threads: int) -> int:
    """Limits threads to the physical cores.

    Ray counts hyperthreads, and torch is slower with more threads than cores.
    """
    import psutil

    return min(threads, psutil.cpu_count(logical=False) or 1)


def load_replica(model: ModelSettings, keys: Keys, ledger: Ledger | None = None) -> Replica:
    """Loads the model in an actor.

    Nodes may differ in their fastest dtype, so the first to tell a job's `ledger` decides.
    """
    keys.install()
    if ledger and model.dtype == "auto" and not model.endpoint:
        from volcano_ray.engine import hardware

        fastest = hardware.choose_dtype("auto", hardware.choose_device(model.device))
        model = replace(model, dtype=ledger.agree("dtype", fastest))
    threads = model.threads and physical_threads(model.threads)
    return load_long_lived(replace(model, threads=threads))


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """What each actor of a batch pool is made from."""

    model: ModelSettings
    method: MethodSettings
    keys: Keys
    paths: SharedPaths
    ledger: Ledger
    starting: int  # how many replicas the pool starts with
    served: str | None  # the name of the `serve` whose replicas answer
