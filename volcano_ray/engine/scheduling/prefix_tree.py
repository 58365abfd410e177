"""The radix tree that says which slots of the KV pool hold which token prefixes.

A holder keeps one node, and with it the whole path from the root. Nodes that nobody holds stay as
a cache until their slots are needed. Only the engine's thread may call the tree.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False, slots=True)
class Node:
    keys: list[int]
    slots: np.ndarray
    end: int  # tokens from the root to the end of this node
    parent: Node | None = field(repr=False)
    holders: int = 0
    children: dict[int, Node] = field(default_factory=dict, repr=False)


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = Node([], np.empty(0, np.int32), 0, None)
        self.evicted_tokens = 0
        # A stack, so that a small run touches little of the pool's memory.
        self._free = np.arange(capacity, dtype=np.int32)[::-1].copy()
        self._free_count = capacity
        # Oldest first. A child is released before its parent, so the oldest is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._idle_tokens = 0

    @property
    def available(self) -> int:
        """Slots that are free, or that eviction would free."""
        return self._free_count + self._idle_tokens

    def allocate(self, count: int) -> np.ndarray:
        while self._free_count < count:
            self._evict_oldest()
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def free(self, slots: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def measure(self, keys: list[int], stop: int) -> tuple[int, int]:
        """How much of `keys[:stop]` is cached, and how much of that is held. Changes nothing."""
        cached = held = 0
        for node, length in self._matches(self.root, keys, stop):
            cached += length
            held += length if node.holders else 0
        return cached, held

    def descend(self, node: Node, keys: list[int], stop: int) -> Iterator[Node]:
        """From a held node, holds and yields each cached node along `keys[:stop]`."""
        for child, length in self._matches(node, keys, stop):
            reached = child if length == len(child.keys) else self._split(child, length)
            if reached.holders == 0:
                self._idle.pop(reached, None)
                self._idle_tokens -= length
            reached.holders += 1
            yield reached

    def grow(self, node: Node, keys: list[int], slots: np.ndarray) -> Node:
        """Adds a held child where `descend` stopped. The tree now owns the slots."""
        child = Node(keys, slots, node.end + len(keys), node, holders=1)
        node.children[keys[0]] = child
        return child

    def release(self, node: Node) -> None:
        while node.parent is not None:
            node.holders -= 1
            if node.holders == 0:
                self._idle[node] = None
                self._idle_tokens += len(node.keys)
            node = node.parent

    def _matches(self, node: Node, keys: list[int], stop: int) -> Iterator[tuple[Node, int]]:
        while node.end < stop and (child := node.children.get(keys[node.end])):
            length = _common_length(child.keys, keys[node.end : min(stop, child.end)])
            whole = length == len(child.keys)
            yield child, length
            if not whole:
                return
            node = child

    def _split(self, lower: Node, length: int) -> Node:
        """The lower half keeps its identity, so that its holders need not be told."""
        end = lower.end - len(lower.keys) + length
        upper = Node(lower.keys[:length], lower.slots[:length], end, lower.parent, lower.holders)
        assert lower.parent is not None
        lower.parent.children[upper.keys[0]] = upper
        lower.keys, lower.slots, lower.parent = lower.keys[length:], lower.slots[length:], upper
        upper.children[lower.keys[0]] = lower
        return upper

    def _evict_oldest(self) -> None:
        node, _ = self._idle.popitem(last=False)
        assert node.parent is not None
        assert not node.children
        del node.parent.children[node.keys[0]]
        self._idle_tokens -= len(node.keys)
        self.evicted_tokens += len(node.keys)
        self.free(node.slots)


def _common_length(one: list[int], other: list[int]) -> int:
    if one == other:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
