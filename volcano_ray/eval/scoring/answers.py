"""Joins an answer file to its questions by identity, and finds the variants that it holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from volcano_ray.core.errors import InputError
from volcano_ray.core.method import Mode
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.core.trace import Loop, initial_in, loop_in
from volcano_ray.data.formats import Row
from volcano_ray.data.tables import its_columns
from volcano_ray.eval.scoring.harnesses import PREDICTION
from volcano_ray.eval.scoring.task import Answers, Id, Task

Outcomes = Mapping[Id, Outcome]
ONLY = ""  # the name of the one variant of a run with no sweep
_LIKE_A_PREDICTION = re.compile(r"(?i)pred(iction)?|response|output|(model|generated)_answer")


class Joined(NamedTuple):
    variants: dict[str, Outcomes]
    unmatched: int  # answers to questions that the data does not hold


def swept(samples: Sequence[Sample], sweep: Sequence[Mapping[str, Any]]) -> list[Sample]:
    """Each sample once for every variant. In one run they share images and prefixes.

    A variant is some settings, and is named after the first.
    """
    labels = [_label(*next(iter(each.items()))) for each in sweep]
    return [
        replace(
            sample,
            id=f"{sample.id}@{label}",
            columns={**sample.columns, "variant": label},
            overrides=each,
        )
        for sample in samples
        for label, each in zip(labels, sweep, strict=True)
    ]


def _label(name: str, value: object) -> str:
    is_round = isinstance(value, int | float) and float(f"{value:g}") == value
    return f"{name}={value:g}" if is_round else f"{name}={value}"


def plain_id(id: object, variant: str | None) -> str:
    """A sample's id, without the variant that `swept` adds."""
    return str(id).strip().removesuffix(f"@{variant}")


def by_variant(samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> dict[str, Outcomes]:
    variants: dict[str, dict[Id, Outcome]] = defaultdict(dict)
    for sample, outcome in zip(samples, outcomes, strict=True):
        variant = sample.columns.get("variant", ONLY)
        variants[variant][plain_id(sample.id, variant)] = outcome
    return dict(variants)


def texts(outcomes: Outcomes) -> Answers:
    return {id: outcome.answer for id, outcome in outcomes.items()}


def initial_answers(outcomes: Outcomes) -> Answers:
    return {id: text for id, o in outcomes.items() if (text := initial_in(o.trace)) is not None}


def by_round(outcomes: Outcomes, *, only_the_ends: bool) -> list[Answers]:
    """The answers before any revision and after each round; with none, the answers alone.

    With `only_the_ends`, an answer stays the initial one until it is the final one.
    """
    loops, initial, final = _loops(outcomes), initial_answers(outcomes), texts(outcomes)
    sets = []
    for rounds in range(
        max((len(loop["rounds"]) for loop in loops.values()), default=bool(initial))
    ):
        then = {id: _after(loop, rounds) or initial[id] for id, loop in loops.items()}
        if only_the_ends:
            then = {id: text for id, text in then.items() if text == final[id]}
        sets.append({**final, **initial, **then})
    return [*sets, final]


def _loops(outcomes: Outcomes) -> dict[Id, Loop]:
    return {id: loop for id, outcome in outcomes.items() if (loop := loop_in(outcome.trace))}


def _after(loop: Loop, rounds: int) -> str | None:
    """The last revision that those rounds accepted."""
    taken = (
        r["revision"] for r in reversed(loop["rounds"][:rounds]) if r["decision"] == "accepted"
    )
    return next(taken, None)


def has_ablations(mode: Mode, options: Mapping[str, Any]) -> bool:
    """Whether a run's traces will hold all that `ablations` needs."""
    rounds = options.get("max_rounds")
    return (
        "rounds" in mode.trace_keys and options.get("decide") != "none" and rounds not in (0, 1, 2)
    )


def ablations(outcomes: Outcomes) -> dict[str, Answers]:
    """The paper's Tables 4 and 5. A three-round trace holds every call that they would make."""
    loops, initial = _loops(outcomes), initial_answers(outcomes)
    if not loops:
        raise InputError("--ablations needs the traces of a run in a Volcano mode")
    if any(loop["stop"] == "max_rounds" and len(loop["rounds"]) < 3 for loop in loops.values()):
        raise InputError("--ablations needs a run with three rounds and a decide rule")
    return {
        "initial only": initial,
        "no decision": {id: t["rounds"][0]["revision"] or initial[id] for id, t in loops.items()},
        **{
            f"{rounds} round{'s' * (rounds > 1)}": {
                id: _after(loop, rounds) or initial[id] for id, loop in loops.items()
            }
            for rounds in (1, 2, 3)
        },
    }


def join(task: Task, location: str, samples: Sequence[Sample]) -> Joined:
    rows: dict[str, list[Row]] = defaultdict(list)
    if not (given := task.answer_rows(location)):
        raise InputError(f"{location} holds no rows")
    for row in given:
        variant = row.cells.get("variant", ONLY) if "trace" in row.cells else ONLY
        rows[variant].append(row)
    joined = {variant: _join(task, each, variant, samples) for variant, each in rows.items()}
    if not any(outcomes for outcomes, _ in joined.values()):
        raise InputError(f"no answer in {location} belongs to these questions")
    unmatched = sum(count for _, count in joined.values())
    return Joined({variant: outcomes for variant, (outcomes, _) in joined.items()}, unmatched)


def _join(
    task: Task, rows: list[Row], variant: str, samples: Sequence[Sample]
) -> tuple[Outcomes, int]:
    by_id = {sample.id: sample for sample in samples}
    columns = task.answer_columns
    candidates: Iterable[Sequence[Id]]
    if "id" in rows[0].cells and rows[0].cells.keys() & {"answer", PREDICTION}:
        columns, candidates = ("answer",), ([_own_id(row, variant, by_id)] for row in rows)
    else:
        candidates = task.identify(samples, rows)
    outcomes: dict[Id, Outcome] = {}
    unmatched = 0
    for row, named in zip(rows, candidates, strict=True):
        column = next((name for name in (PREDICTION, *columns) if name in row.cells), None)
        if column is None:
            raise InputError(
                f"{row.place} has no `{(*columns, 'answer')[0]}`. {its_columns(row)} Name the one "
                "with the model's answers with --prediction-column."
            )
        if column == "answer" and "trace" not in row.cells and (rivals := _rivals(row)):
            raise InputError(
                f"{row.place} has both `answer` and `{rivals[0]}`. Say which holds the model's "
                "answers with --prediction-column."
            )
        text = None if row.cells[column] is None else str(row.cells[column])
        trace = row.cells.get("trace")
        found = [id for id in named if id in by_id]
        unmatched += not found
        # A question that the data holds several times takes its answers one by one.
        if free := [id for id in found if id not in outcomes]:
            outcomes[free[0]] = Outcome(text, None, trace if isinstance(trace, dict) else None)
        elif found and outcomes[found[0]].answer != text:
            raise InputError(f"{row.place}: a second, different answer to {found[0]}")
    return outcomes, unmatched


def _rivals(row: Row) -> list[str]:
    """Columns beside which `answer` may be the data set's own."""
    names = [name for name in row.cells if _LIKE_A_PREDICTION.fullmatch(name)]
    return names + ["text"] * (row.cells.keys() >= {"question", "text"})


def _own_id(row: Row, variant: str, by_id: Mapping[Id, Sample]) -> str:
    id, asked = (
        plain_id(row.cells.get("id"), variant),
        row.cells.get("question"),
    )
    if id in by_id and asked and str(asked).strip() != by_id[id].columns["question"].strip():
        raise InputError(
            f"{row.place} answers {asked!r}, and {id} is another question: give as --data the "
            "files that were answered"
        )
    return id
