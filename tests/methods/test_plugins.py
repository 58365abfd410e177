"""Users' methods in Python: options, composition, faults, and the examples."""

import asyncio
import json
import math
import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
import torch
from PIL.ImageFilter import GaussianBlur

from tests.support.data import ROOT, chat, photo
from tests.support.processes import python
from volcano_ray import Answer, InputError, MethodSettings, Option, Request, SampleError
from volcano_ray.core.images import decode, load_image
from volcano_ray.core.sample import Sample
from volcano_ray.core.trace import Round, by_kind
from volcano_ray.eval.scoring.answers import swept
from volcano_ray.methods import known_mode, load_mode
from volcano_ray.methods.rvd import rvd

HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A cow."}]
SHORT = {"max_new_tokens": 6}


async def shout(model, chat, sampling, *, marks: int = 1):
    done = await model.generate(Request((chat,), sampling))
    return Answer(done.text + "!" * marks)


async def upper(model, chat, sampling, initial, *, tail: str = ""):
    return Answer(initial.text.upper() + tail, {"was": len(initial.text)})


async def typed(
    model,
    chat,
    sampling,
    *,
    count: Annotated[int, Option("How many.", low=1, high=9)] = 2,
    share: float | None = 0.5,
    loud: bool = False,
    kind: Literal["none", "some"] = "some",
    words: tuple[str, ...] = (),
    file: Path | None = None,
    guessed=1.5,
):
    return Answer("")


def test_a_function_is_a_mode(toy):
    plain = toy.ask(photo(0), "Q?", mode="direct", **SHORT)
    got = toy.ask(photo(0), "Q?", mode=shout, marks=3, **SHORT)
    assert (got.text, got.trace) == (plain.text + "!!!", plain.trace | {"mode": "shout"})


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("count", "3", 3),
        ("count", np.int64(3), 3),
        ("share", "none", None),
        ("share", 1, 1.0),
        ("loud", "TRUE", True),
        ("loud", "0", False),
        ("kind", "none", "none"),
        ("words", "a,b", ("a", "b")),
        ("file", "/a.txt", Path("/a.txt")),
        ("guessed", "2", 2.0),
    ],
)
def test_an_option_takes_its_type_or_text_for_it(name, given, value):
    got = MethodSettings(mode=typed, **{name: given}).options[name]
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"count": "2.5"}, "--count must be a whole number"),
        ({"count": 2.5}, "--count must be a whole number"),
        ({"count": True}, "--count must be a whole number"),
        ({"count": 10}, "between 1 and 9"),
        ({"share": "nan"}, "a finite number"),
        ({"loud": "very"}, "true or false"),
        ({"kind": "all"}, "one of none, some"),
        ({"words": 3}, "a list, each text"),
        ({"beta": 3}, "unknown settings: beta"),
    ],
)
def test_a_wrong_option_is_refused_with_the_options_listed(given, cause):
    with pytest.raises(InputError, match=cause) as caught:
        MethodSettings(mode=typed, **given)
    assert "count: a whole number. How many. Default: 2." in str(caught.value)


def test_what_is_no_method_is_refused(toy):
    async def two(model, chat): ...
    async def clashes(model, chat, sampling, *, seed=1): ...
    async def odd(model, chat, sampling, *, table: dict = None): ...  # noqa: RUF013
    async def needs(model, chat, sampling, *, word: str): ...

    for function, cause in (
        (lambda model, chat, sampling: None, "async def"),
        (two, r"must take \(model, chat, sampling\)"),
        (clashes, "option seed, as every mode has"),
        (odd, "option table of odd: its type must be"),
        (needs, "--word is required"),
    ):
        with pytest.raises(InputError, match=cause):
            toy.ask(None, "Q?", mode=function)


@pytest.mark.parametrize("inner", ["direct", "rvd", "vcd", "anchor", f"{__name__}:shout"])
@pytest.mark.parametrize("outer", ["volcano", f"{__name__}:upper"])
def test_any_method_that_revises_takes_any_other_s_answer(toy, outer, inner):
    alone = toy.ask(photo(0), "Q?", history=HISTORY, mode=inner, **SHORT)
    both = toy.ask(photo(0), "Q?", history=HISTORY, mode=f"{outer}+{inner}", **SHORT)
    assert both.trace["initial"] == alone.text
    assert both.trace.get("tokens") == alone.trace.get("tokens")
    assert both.trace["mode"] == f"{outer.split(':')[-1]}+{alone.trace['mode']}"
    assert both.trace["rounds"] if outer == "volcano" else both.text == alone.text.upper()


def test_a_revised_revision_keeps_both_traces(toy):
    loop = toy.ask(photo(0), "Q?", mode="volcano", decide="none", **SHORT)
    got = toy.ask(photo(0), "Q?", mode=f"{__name__}:upper+volcano", decide="none", **SHORT)
    assert got.trace["initial"] == loop.text != loop.trace["initial"]
    assert got.trace["inner"] == {key: loop.trace[key] for key in ("initial", "rounds", "stop")}


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("rvd+volcano", "rvd revises no answer"),
        ("volcano+volcano", "twice"),
        ("volcano+", "no method"),
    ],
)
def test_methods_that_do_not_fit_are_refused(mode, cause):
    with pytest.raises(InputError, match=cause):
        load_mode(mode)


def test_a_method_may_call_another(toy):
    async def strong(model, chat, sampling):
        return await rvd(model, chat, sampling, beta=8)

    asked = {"history": HISTORY, **SHORT}
    got, theirs = (
        toy.ask(photo(0), "Q?", mode=strong, **asked),
        toy.ask(photo(0), "Q?", beta=8, **asked),
    )
    assert (
        got.trace["alpha"]
        == theirs.trace["alpha"]
        != toy.ask(photo(0), "Q?", beta=1, **asked).trace["alpha"]
    )


def test_an_exception_fails_its_row_with_the_user_s_line(toy):
    async def brittle(model, chat, sampling):
        def blend(logits, steps):
            return logits[5]

        match chat.question:
            case "divide":
                return 1 / 0
            case "request":
                Request((chat, chat), sampling)
            case "blend":
                await model.generate(Request((chat,), sampling, blend))
            case "text":
                return "not an Answer"
        return await shout(model, chat, sampling)

    asked = ("divide", "request", "blend", "text", "fine")
    samples = [Sample.from_row(each, {"question": each}) for each in asked]
    *failed, fine = asyncio.run(toy.answer_samples(samples, MethodSettings(mode=brittle, **SHORT)))
    lines = ("return 1 / 0", "Request((chat, chat), sampling)", "return logits[5]", "Answer(text")
    assert [line in each.error for line, each in zip(lines, failed, strict=True)] == [True] * 4
    assert all("volcano_ray/" not in each.error for each in failed)
    assert fine.answer.endswith("!")
    with pytest.raises(SampleError, match="ZeroDivisionError"):
        toy.ask(None, "divide", mode=brittle)


def test_any_trace_becomes_json_and_a_familiar_key_is_not_misread(toy):
    @dataclass
    class Notes:
        rounds: int = 3
        alpha: object = torch.tensor([0.5])
        tokens: object = np.int64(4)
        initial: float = -math.inf
        mode: str = "mine"

    async def noting(model, chat, sampling):
        return Answer("said", Notes())

    known, own = by_kind(json.loads(json.dumps(toy.ask(None, "Q?", mode=noting).trace)))
    assert own == {"rounds": 3, "alpha": [0.5], "tokens": 4, "initial": None}
    assert known["mode"] == "noting"


def write_plugin(folder, word):
    (folder / "words").mkdir(exist_ok=True, parents=True)
    (folder / "words/first.py").write_text(f"WORD = {word!r}")
    (folder / "random.py").write_text(
        "import random\nfrom functools import cache\nfrom volcano_ray import Answer\n"
        "@cache\ndef word():\n    from words.first import WORD\n    return WORD\n"
        "async def rvd(model, chat, sampling):\n    return Answer(random.choice([word()]))\n"
    )
    return f"{folder}/random.py:rvd"


def test_a_file_goes_with_its_neighbours_to_a_process_that_has_neither(tmp_path):
    modes = [load_mode(write_plugin(tmp_path / "c++", word)) for word in ("old", "new")]
    assert modes[0].name == "rvd-plugin"
    (tmp_path / "modes").write_bytes(pickle.dumps([pickle.dumps(mode) for mode in modes]))
    (tmp_path / "c++").rename(tmp_path / "gone")
    run = (
        "import asyncio, pickle, sys\nfor each in pickle.load(open(sys.argv[1], 'rb')):\n"
        "    print(asyncio.run(pickle.loads(each)(None, None, None, {})).text)"
    )
    assert python("-c", run, tmp_path / "modes").split() == ["old", "new"]


def test_an_entry_point_is_loaded_only_when_the_user_names_it(toy, tmp_path, monkeypatch):
    (tmp_path / "paper_methods.py").write_text(
        "from volcano_ray import Answer\nasync def f(model, chat, sampling): return Answer('mine')"
    )
    (info := tmp_path / "paper-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: paper\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[volcano_ray.methods]\npaper = paper_methods:f\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("paper", "paper_methods:f", f"{tmp_path}/paper_methods.py:f"):
        with pytest.raises(InputError, match="there is no method"):
            known_mode(name)
    assert "paper_methods" not in sys.modules
    got = toy.ask(None, "Q?", mode="volcano+paper", max_rounds=0)
    assert (got.text, got.trace["mode"]) == ("mine", "volcano+paper")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "has no attribute 'f'"),
        ("def f(:", "SyntaxError"),
        ("\n{}[1]", "line 2"),
        (None, "No such file"),
    ],
)
def test_a_file_that_does_not_load_is_named(tmp_path, source, cause):
    if source:
        (tmp_path / "m.py").write_text(source)
    with pytest.raises(InputError, match=f"(?s)cannot load the method .*m.py:f.*{cause}"):
        load_mode(f"{tmp_path}/m.py:f")


def test_the_decoding_example_is_the_naive_two_passes(llava, llava_oracle):
    asked, ids = chat(photo(3), "What is it?"), []
    mode = f"{ROOT}/examples/blurred.py:blurred"
    settings = MethodSettings(mode=mode, max_new_tokens=10, strength=9, ramp=4)
    got = asyncio.run(llava.answer(asked, settings, on_token=lambda _, token: ids.append(token.id)))
    blurred = asked.with_images(lambda each: load_image(decode(each).filter(GaussianBlur(16))))
    with torch.inference_mode():
        sharp, soft = (
            llava_oracle.model(torch.tensor([prompt + ids[:-1]]), pixels)
            .logits[0, -10:, :32000]
            .log_softmax(1)
            for prompt, pixels in map(llava_oracle.inputs, (asked, blurred))
        )
    mixed = sharp + 9 * (torch.arange(10)[:, None] / 4).clamp(max=1) * (sharp - soft)
    assert ids == mixed.masked_fill(sharp < sharp.amax(1, True) - 2, -math.inf).argmax(1).tolist()
    assert (
        got.trace["overruled"]
        == [at for at, id in enumerate(ids) if id != sharp[at].argmax()]
        != []
    )


def test_the_multi_call_example_keeps_the_best_of_distinct_drafts(toy):
    got = toy.ask(photo(0), "Q?", mode=f"{ROOT}/examples/best_of.py:best_of", drafts=4, **SHORT)
    texts, scores = got.trace["candidates"], got.trace["log_odds"]
    assert (len(set(texts)), texts[0]) == (5, toy.ask(photo(0), "Q?", **SHORT).text)
    assert got.text == texts[np.argmax(scores)]
    assert got.trace["usage"]["calls"] == 10


def test_a_method_s_own_stream_and_sampling_are_kept(toy):
    async def listening(model, chat, sampling):
        heard = []
        asked = Request((chat,), replace(sampling, logprobs=2), on_token=heard.append)
        done = await model.generate(asked)
        return Answer(done.text, {"alternatives": [len(token.alternatives) for token in heard]})

    settings, ours = MethodSettings(mode=listening, **SHORT), []
    asking = toy.answer(
        chat(None, "Q?"), settings, on_token=lambda *each: ours.append(each), stop=["none"]
    )
    assert asyncio.run(asking).trace["alternatives"] == [2] * len(ours) != []


def test_each_example_is_short():
    lengths = [len(file.read_text().splitlines()) for file in (ROOT / "examples").glob("*.py")]
    assert len(lengths) == 3
    assert max(lengths) < 40


def test_a_forgotten_star_or_comma_is_refused():
    async def starless(model, chat, sampling, alpha=1.0): ...

    with pytest.raises(InputError, match=r"its options after a \*"):
        load_mode(starless)
    with pytest.raises(InputError, match="a tuple of texts"):
        Request((chat(None, "Q?"),), MethodSettings().sampling, continuations="Yes")


def test_options_as_people_declare_them(toy):
    async def loose(
        model,
        chat,
        sampling,
        *,
        top: float = math.inf,
        sizes=[1, 2],  # noqa: B006
        either: int | float = 1,
        side: Literal["a", "b"] | None = "a",
    ):
        sizes.append(0)
        return Answer(repr((top, sizes, either, side)), None)

    settings = MethodSettings(mode=loose, either="0.5", side="none")
    samples = [Sample.from_row(n, {"question": "Q?"}) for n in range(2)]
    said = [each.answer for each in asyncio.run(toy.answer_samples(samples, settings))]
    assert said == ["(inf, [1, 2, 0], 0.5, None)"] * 2


@pytest.mark.parametrize("way", ["exit", "cancel", "group", "cause"])
def test_an_unusual_exception_fails_its_row_too(toy, way):
    async def divide():
        return 1 / 0

    async def fails(model, chat, sampling):
        if way == "exit":
            sys.exit("no key")
        if way == "cancel":
            (draft := asyncio.create_task(asyncio.sleep(9))).cancel()
            await draft
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(divide())
        except* ZeroDivisionError as errors:
            if way == "cause":
                raise KeyError("outer") from errors
            raise

    asked = [Sample.from_row(0, {"question": "Q?"})]
    (outcome,) = asyncio.run(toy.answer_samples(asked, MethodSettings(mode=fails)))
    assert {"exit": "sys.exit(", "cancel": "await draft"}.get(way, "return 1 / 0") in outcome.error


def test_claims_and_rounds_of_another_shape_are_the_method_s_own():
    claim = {"text": 3, "start": 0, "end": 1, "support": None, "supported": False}
    own = {"claims": [claim], "rounds": [dict.fromkeys(Round.__annotations__)], "stop": "x"}
    assert by_kind({"initial": "a", "unchecked": None, "added": [], **own})[0] == {"initial": "a"}


def test_only_the_mode_s_own_options_are_recorded():
    assert MethodSettings(mode="direct", beta=3).recorded() == {
        "mode": "direct",
        "max_new_tokens": 1024,
        "temperature": 0,
        "top_p": 1,
        "seed": 0,
        "system": None,
    }


@pytest.mark.parametrize("edit", ["lib/helper.py", "words.txt", "other function", "task"])
def test_whatever_changes_a_plug_in_s_answers_stops_it_resuming(tmp_path, edit):
    (tmp_path / "lib").mkdir()
    for name in ("lib/helper.py", "words.txt"):
        (tmp_path / name).write_text("A = 1")
    (tmp_path / "m.py").write_text(
        "import sys\nfrom pathlib import Path\n"
        "sys.path.insert(0, str(Path(__file__).parent / 'lib'))\nimport helper\n"
        "def make():\n    async def f(model, chat, sampling, *, words: Path, task='a'): ...\n"
        "    return f\none, two = make(), make()"
    )
    (tmp_path / "q.jsonl").write_text('{"question": "Q?"}')
    script = (
        "import sys\nfrom tests.support.chunks import echo_rows, MethodSettings\n"
        "here, name, task = sys.argv[1:]\n"
        "options = dict(words=f'{here}/words.txt', task=task)\n"
        "method = MethodSettings(mode=f'{here}/m.py:{name}', **options)\n"
        "try: print(echo_rows(f'{here}/out', f'{here}/q.jsonl', method=method))\n"
        "except ValueError as error: print(error)"
    )
    assert [python("-c", script, tmp_path, "one", "a").strip() for _ in "12"] == ["[0]", "[]"]
    if "." in edit:
        (tmp_path / edit).write_text("A = 22")
    asked = "two" if edit == "other function" else "one", "b" if edit == "task" else "a"
    assert "holds a different run" in python("-c", script, tmp_path, *asked)


def test_two_plug_ins_may_not_have_different_modules_of_one_name(tmp_path):
    for name, signature in (("a", ", initial"), ("b", "")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tools.py").write_text(f"NAME = {name!r}")
        source = f"async def {name}(model, chat, sampling{signature}):\n    import tools"
        (tmp_path / name / "m.py").write_text(source)
    with pytest.raises(InputError, match="are both tools"):
        load_mode(f"{tmp_path}/a/m.py:a+{tmp_path}/b/m.py:b")


def test_a_sweep_keeps_every_value_apart():
    values = [{"k": each} for each in (None, 1.0, 1.0000001)]
    assert [each.id for each in swept([Sample("q")], values)] == [
        "q@k=None",
        "q@k=1",
        "q@k=1.0000001",
    ]
