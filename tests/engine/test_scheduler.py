"""Seeded property tests. A slot's stand-in value is the whole prefix that produced it."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import check_scheduler, check_tree
from volcano_ray.core.chat import Sampling
from volcano_ray.engine.scheduling.plan import plan
from volcano_ray.engine.scheduling.prefix_tree import PrefixTree
from volcano_ray.engine.scheduling.scheduler import Counters, Limits, Scheduler
from volcano_ray.engine.scheduling.sequence import Rank, SampledToken, SequenceGroup
from volcano_ray.models.prompt import Prompt

runs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 30])), min_size=1, max_size=4)
prompts = runs.map(lambda each: [key for key, count in each for _ in range(count)])
arrivals = st.fixed_dictionaries(
    {
        "prompts": st.lists(prompts, min_size=1, max_size=3),
        "new": st.sampled_from([1, 3, 60]),
        "priority": st.integers(0, 1),
        "at": st.integers(0, 20),
        "cancel_after": st.none() | st.integers(0, 12),
    }
)


def new_group(prompts, new, serial, priority=0):
    sampling = Sampling(max_new_tokens=new)
    return SequenceGroup(
        [Prompt(tuple(p)) for p in prompts], sampling, None, Rank(-priority, 0, serial)
    )


def next_token(group):
    return SampledToken((len(group.sequences[0].keys) - group.is_pending) // 7 % 3)


def run_step(scheduler, pool, unread=None):
    """Writes each row's slot, then checks that its attention would read exactly its own prefix.

    `unread` holds the tokens of the step before, if this one was planned ahead.
    """
    step = scheduler.schedule()
    packed = plan(step) if step.chunks else None
    if unread:
        if packed:
            for row in np.flatnonzero(packed.ids < 0):
                packed.ids[row] = unread[packed.ids[row]][1].id
        for group, token in unread:
            group.append(token)
        unread.clear()
    if packed:
        prefixes = {}
        for sequence, start, stop, _ in step.chunks:
            for position in range(start, stop + len(sequence.draft)):
                prefixes[sequence.slots[position]] = tuple(
                    (sequence.keys + sequence.draft)[: position + 1]
                )
        assert sorted(prefixes) == sorted(packed.slots)
        pool.update(prefixes)
        reads = [[] for _ in packed.ids]
        for blocks, causal in ((packed.shared, 0), (packed.own, 1)):
            for row, rows, key, keys in blocks:
                for each in range(rows):
                    reads[row + each].extend(
                        packed.key_slots[key : key + keys - causal * (rows - 1 - each)]
                    )
        for slot, id, position, read in zip(
            packed.slots, packed.ids, packed.positions[:, 0], reads, strict=True
        ):
            prefix = pool[slot]
            assert (id, position) == (prefix[-1], len(prefix) - 1)
            assert [pool[each] for each in read] == [prefix[: n + 1] for n in range(len(prefix))]
        wanted = [
            (*c.keys, *c.draft[:n])
            for group in step.to_sample
            for c in group.sequences
            for n in range(1 + len(c.draft))
        ]
        assert [pool[slot] for slot in packed.slots[packed.logit_rows]] == wanted
    if scheduler.plan_ahead(step):
        unread += [(group, next_token(group)) for group in step.to_sample]
    for group in [] if unread else step.to_sample:
        draft = group.sequences[0].draft
        for guess in [*draft, None]:
            group.append(next_token(group))
            if group.tokens[-1].id != guess:
                break
        if draft:
            scheduler.end_draft(group)
        if len(group.tokens) == group.sampling.max_new_tokens:
            scheduler.remove(group)
    check_scheduler(scheduler)
    return step


@settings(max_examples=200)
@given(
    st.lists(arrivals, min_size=1, max_size=10),
    st.sampled_from([40, 150, 400, 5000]),
    st.sampled_from([3, 16, 500]),
    st.sampled_from([3, 64]),
    st.booleans(),
)
def test_every_group_ends_on_the_right_values_and_no_slot_leaks(
    wanted, capacity, step_tokens, sequences, plans_ahead
):
    limits = Limits(
        step_tokens=step_tokens,
        step_tiles=2,
        sequences=sequences,
        draft_rows=2 if plans_ahead else step_tokens,
        plans_ahead=plans_ahead,
    )
    scheduler, pool, dropped = Scheduler(capacity, limits, Counters()), {}, set()
    groups = [new_group(w["prompts"], w["new"], n, w["priority"]) for n, w in enumerate(wanted)]
    now, unread = 0, []
    while now <= 20 or scheduler.running or scheduler.waiting or unread:
        for group, want in zip(groups, wanted, strict=True):
            if want["at"] == now:
                scheduler.add(group)
            if want["cancel_after"] == now - want["at"]:
                scheduler.remove(group)
                dropped.add(group)
        step = run_step(scheduler, pool, unread)
        assert step.tokens <= step_tokens + sum(len(group.sequences) for group in step.to_sample)
        assert sum(len(group.sequences) for group in scheduler.running) <= sequences
        for group in step.too_large:
            assert sum(len(sequence.keys) for sequence in group.sequences) > capacity
            dropped.add(group)
        now += 1
        assert now < 5000, "no progress"
    assert all(
        len(group.tokens) == group.sampling.max_new_tokens for group in set(groups) - dropped
    )
    assert scheduler.tree.available == capacity


@given(st.lists(st.tuples(prompts, st.booleans()), max_size=25))
def test_the_tree_finds_the_longest_stored_prefix(insertions):
    tree, stored, held = PrefixTree(5000), {()}, []
    for keys, keep in insertions:
        longest = max(n for n in range(len(keys) + 1) if tuple(keys[:n]) in stored)
        in_use = max(
            [0] + [n for other, _ in held for n in range(longest + 1) if other[:n] == keys[:n]]
        )
        assert tree.measure(keys, len(keys)) == (longest, in_use)
        node = [tree.root, *tree.descend(tree.root, keys, len(keys))][-1]
        assert node.end == longest
        if longest < len(keys):
            node = tree.grow(node, keys[longest:], tree.allocate(len(keys) - longest))
        stored |= {tuple(keys[: n + 1]) for n in range(len(keys))}
        held.append((keys, node)) if keep else tree.release(node)
        check_tree(tree, [])
    pinned = {tuple(keys[: n + 1]) for keys, _ in held for n in range(len(keys))}
    assert tree.available == 5000 - len(pinned)
    check_tree(tree, [tree.allocate(tree.available)])
    assert all(tree.measure(keys, len(keys))[0] == len(keys) for keys, _ in held)


def test_the_least_recently_used_prefix_is_evicted_first():
    tree = PrefixTree(6)
    for keys in ([1, 1, 1], [2, 2, 2]):
        tree.release(tree.grow(tree.root, keys, tree.allocate(3)))
    tree.release(*tree.descend(tree.root, [1, 1, 1], 3))
    tree.allocate(1)
    assert (tree.measure([1, 1, 1], 3)[0], tree.measure([2, 2, 2], 3)[0]) == (3, 0)


def test_a_shared_prefix_is_computed_once_and_read_once():
    scheduler = Scheduler(5000, Limits(step_tokens=1000, step_tiles=2, sequences=64), Counters())
    for serial in range(20):
        scheduler.add(new_group([[0] * 5 + [1 + serial % 2] * 200 + [10 + serial, 3]], 5, serial))
    pool = {}
    assert run_step(scheduler, pool).tokens == 5 + 2 * 200 + 20 * 2
    decode = plan(scheduler.schedule())
    assert np.array_equal(decode.shared[:, [1, 3]], [[10, 205], [10, 205]])
    assert len(decode.key_slots) == 2 * 205 + 20 * 3


def test_a_higher_priority_takes_the_place_of_running_work():
    scheduler = Scheduler(100, Limits(step_tokens=100, step_tiles=2, sequences=8), Counters())
    low, same, urgent = (
        new_group([[1] * 60], 20, 0),
        new_group([[2] * 60], 20, 1),
        new_group([[3] * 60], 2, 2, 1),
    )
    pool = {}
    for group, expected in ((low, low), (same, low), (urgent, urgent)):
        scheduler.add(group)
        assert run_step(scheduler, pool).to_sample == [expected]


def test_prefill_of_a_lower_priority_waits_for_an_urgent_group_and_decoding_goes_on():
    scheduler = Scheduler(1000, Limits(step_tokens=50, step_tiles=2, sequences=8), Counters())
    pool, decoding, urgent = {}, new_group([[1] * 10], 20, 0), new_group([[4] * 10], 3, 3, 1)
    for group in (decoding, new_group([[2] * 200], 5, 1), new_group([[3] * 10], 5, 2)):
        scheduler.add(group)
    assert run_step(scheduler, pool).tokens == 50
    scheduler.add(urgent)
    steps = [run_step(scheduler, pool) for _ in range(2)]
    assert [(step.tokens, set(step.to_sample)) for step in steps] == [
        (11, {decoding, urgent}),
        (2, {decoding, urgent}),
    ]
    scheduler.remove(urgent)
    assert run_step(scheduler, pool).tokens == 50
