"""Blends and distortions that users write: their state is their own, and so are their faults."""

import sys
import traceback
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.data import chat, photo
from tests.support.engines import complete, complete_in_order, fixed, ids_of, small_engine
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.core.stateless import is_stateless

ASKED = chat(photo(0), "Is there a dog?")
BATCH_SIZES = []


@pytest.fixture(params=[False, True], ids=["in turn", "planning ahead"])
def engine(toy_folder, request):
    return small_engine(toy_folder, 20_000, plans_ahead=request.param)


class Forgiving:
    """An engine that returns each request's exception."""

    def __init__(self, engine):
        self.engine, self.prompt, self.core = engine, engine.prompt, engine.core

    async def generate(self, request):
        try:
            return await self.engine.generate(request)
        except BaseException as error:
            return error


def functions_in(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def first(logits, steps):
    BATCH_SIZES.append(len(steps))
    return logits[0]


def fails_at_step_5(logits, steps):
    logits.neg_()
    if (steps == 5).any():
        BATCH_SIZES.append(len(steps))
        raise KeyError("the fifth")
    return logits[0]


@dataclass(frozen=True)
class Holding:
    held: object = None

    def __call__(self, logits, steps):
        return first(logits, steps)


@dataclass
class Counting:
    seen: list = field(default_factory=list)

    def __call__(self, logits, steps):
        self.seen.append(steps.tolist())
        return logits[0]


@dataclass(unsafe_hash=True)
class Mutable:
    calls: int = 0


@dataclass(frozen=True)
class Hiding:
    seen: list = field(default_factory=list, compare=False)


def closure():
    seen = []

    def blend(logits, steps):
        seen.append(steps.tolist())
        return logits[0]

    blend.seen = seen
    return blend


@pytest.mark.parametrize(
    "value", [first, Holding(), Holding((1.5, "a", np.float64(2), first)), Holding().__call__]
)
def test_what_is_stateless(value):
    assert is_stateless(value)


@pytest.mark.parametrize(
    "value",
    [
        *(lambda: 0, closure(), partial(first), object(), Counting(), Counting().__call__),
        *(Mutable(), Hiding(), Holding([]), Holding((closure(),)), Holding(torch.ones(2))),
    ],
)
def test_what_may_keep_state(value):
    assert not is_stateless(value)


@pytest.mark.parametrize("make", [lambda: first, lambda: Holding(1)])
def test_equal_stateless_blends_share_a_batch_and_a_result(engine, make):
    BATCH_SIZES.clear()
    done = complete_in_order(engine, *(fixed(count, ASKED, blend=make()) for count in (2, 3, 3)))
    assert complete(engine, fixed(3, ASKED, blend=make())) == done[2:]
    assert BATCH_SIZES == [2, 2, 1]
    assert done[2:] == complete(engine, fixed(3, ASKED))


@pytest.mark.parametrize("plans_ahead", [False, True])
@pytest.mark.parametrize("make", [closure, Counting])
def test_a_blend_with_state_sees_each_step_once_under_preemption(toy_folder, make, plans_ahead):
    engine = small_engine(toy_folder, 300, step_tokens=40, plans_ahead=plans_ahead)
    requests = [fixed(120, ASKED, blend=make()) for _ in range(3)]
    complete_in_order(engine, *requests)
    assert engine.counters.preemptions > 0
    assert [each.blend.seen for each in requests] == [[[step] for step in range(120)]] * 3


def test_a_blend_with_state_is_never_merged_or_answered_from_the_cache(engine):
    request = fixed(1, ASKED, blend=closure())
    complete_in_order(engine, request, request)
    complete(engine, request)
    assert request.blend.seen == [[0]] * 3


def test_a_blend_with_state_sees_no_step_past_the_end_token(engine):
    seen = []

    def ends_at_step_3(logits, steps):
        seen.append(steps.item())
        end = torch.tensor([engine.family.end_ids[0]])
        return logits[0].index_fill(1, end, 1e9 if seen[-1] == 3 else -1e9)

    ending = Request((ASKED,), Sampling(max_new_tokens=9), ends_at_step_3)
    assert complete_in_order(engine, ending, fixed(9, ASKED))[0].new_tokens == 4
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("blend", "kind", "cause"),
    [
        (lambda logits, _: None, TypeError, "not NoneType"),
        (lambda logits, _: logits, TypeError, "not torch.float32 of shape [1, 1, "),
        (lambda logits, _: logits[0, :, :7], TypeError, "not torch.float32 of shape [1, 7]"),
        (lambda logits, _: logits[0].numpy(), TypeError, "not ndarray"),
        (lambda logits, _: logits[0].long(), TypeError, "not torch.int64"),
        (lambda logits, _: (logits[0], None, None), TypeError, "not tuple"),
        (lambda logits, _: (logits[0], 0.5), TypeError, "[batch] = [1], not float"),
        (lambda logits, _: (logits[0], logits[0]), TypeError, "[batch] = [1], not torch.float32"),
        (lambda logits, _: logits[0] - torch.inf, FloatingPointError, "a token above -inf"),
        (lambda logits, _: sys.exit("enough"), SystemExit, "enough"),
    ],
)
def test_a_faulty_blend_fails_its_own_request(toy, blend, kind, cause):
    toy.generator.clear_caches()
    requests = fixed(4, ASKED), fixed(4, ASKED, blend=blend)
    good, bad = complete_in_order(Forgiving(toy.generator), *requests)
    assert (good.new_tokens, type(bad)) == (4, kind)
    assert cause in str(bad)


def test_of_a_shared_blend_s_rows_only_the_guilty_fail(toy_folder):
    # The second prompt takes two steps to prefill, so it is at its last when the first fails.
    engine = small_engine(toy_folder, 2000, step_tokens=150)
    guilty = fixed(9, chat(None, "Why?"), blend=fails_at_step_5)
    innocent = fixed(5, chat(None, "dog " * 150), blend=fails_at_step_5)
    BATCH_SIZES.clear()
    error, done = complete_in_order(Forgiving(engine), guilty, innocent)
    assert BATCH_SIZES == [2, 1]
    assert (repr(error), error.__context__) == ("KeyError('the fifth')", None)
    assert functions_in(error)[-1] == "fails_at_step_5"
    engine.clear_caches()
    assert [done] == complete(engine, innocent)


def distorted(distortion):
    return fixed(6, chat(replace(photo(0), distortion=distortion), ASKED.question))


@dataclass(frozen=True)
class Scale:
    by: float = field(repr=False)

    def __call__(self, pixels):
        return pixels * self.by


@dataclass
class UnhashableScale:
    by: float = field(repr=False)
    __call__ = Scale.__call__


class PlainScale:
    """With the `repr` of an object whose address was reused."""

    __call__ = Scale.__call__

    def __init__(self, by):
        self.by = by

    def __repr__(self):
        return "<PlainScale at 0x1>"


@pytest.mark.parametrize("kind", [Scale, UnhashableScale, PlainScale])
def test_distortions_that_print_alike_share_no_features(toy_folder, kind):
    engine = small_engine(toy_folder, 2000)
    plain, same, other = (complete(engine, distorted(d)) for d in (None, kind(1), kind(-3)))
    assert plain == same != other


def test_a_changed_distortion_is_run_again_and_an_equal_one_is_not(toy_folder):
    engine, scale = small_engine(toy_folder, 2000), PlainScale(1)
    before = complete(engine, distorted(scale))
    scale.by = -3
    assert complete(engine, distorted(scale)) != before
    for number in (0, 1, 2, 3, 4, 0):  # by the last, the first image's layout is forgotten
        complete(engine, fixed(1, chat(replace(photo(number), distortion=Scale(2)), "Why?")))
    assert engine.counters.vision_passes == 2 + 5


def test_a_faulty_distortion_fails_its_own_request(toy):
    def raising(pixels):
        raise KeyError("no")

    faults = raising, lambda pixels: pixels[..., :3], lambda pixels: None
    requests = map(distorted, (None, lambda pixels: pixels.astype(np.float64), *faults))
    plain, wide, raised, *wrong = complete(Forgiving(toy.generator), *requests)
    assert ids_of(wide) == ids_of(plain)
    assert functions_in(raised)[-1] == "raising"
    assert ["must return an array of shape" in str(error) for error in wrong] == [True, True]
