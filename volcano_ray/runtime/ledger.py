"""Counters and choices that a job's processes share. They outlive an actor."""

import uuid
from dataclasses import dataclass, field

from volcano_ray.runtime.ray_internals import key_value_store


@dataclass(frozen=True)
class Ledger:
    """One job's entries in Ray's key-value store. A number that was never set is 0."""

    job: str = field(default_factory=lambda: f"volcano-ray-{uuid.uuid4().hex}")

    def __getitem__(self, name: str) -> int:
        return int(key_value_store(self.job).get(name) or 0)

    def __setitem__(self, name: str, number: int) -> None:
        if number:
            key_value_store(self.job).put(name, str(number))
        else:
            key_value_store(self.job).delete(name)

    def agree[Text: str](self, name: str, proposal: Text) -> Text:
        """The first proposal that any process made under this name."""
        key_value_store(self.job).put(name, proposal, overwrite=False)
        return key_value_store(self.job).get(name).decode()

    def count(self, prefix: str) -> int:
        """How many names begin with `prefix` and do not stand at 0."""
        return len(key_value_store(self.job).list(prefix))
