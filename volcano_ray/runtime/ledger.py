"""Small notes that a job's processes share. They outlive an actor, in Ray's key-value store.

Ray has no public calls for that store, so all of ours are here.
"""

import uuid
from dataclasses import dataclass, field
from typing import cast


@dataclass(frozen=True)
class Ledger:
    job: str = field(default_factory=lambda: f"volcano-ray-{uuid.uuid4().hex}")

    def __getitem__(self, name: str) -> int:
        from ray.experimental.internal_kv import _internal_kv_get

        return int(_internal_kv_get(name, namespace=self.job) or 0)

    def __setitem__(self, name: str, number: int) -> None:
        from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

        if number:
            _internal_kv_put(name, str(number), namespace=self.job)
        else:
            _internal_kv_del(name, namespace=self.job)

    def agree[Text: str](self, name: str, proposal: Text) -> Text:
        """The first proposal that any process made under this name."""
        from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

        _internal_kv_put(name, proposal, overwrite=False, namespace=self.job)
        return cast("Text", _internal_kv_get(name, namespace=self.job).decode())

    def count(self, prefix: str) -> int:
        """Of the names that begin so, and do not stand at 0."""
        from ray.experimental.internal_kv import _internal_kv_list

        return len(_internal_kv_list(prefix, namespace=self.job))
