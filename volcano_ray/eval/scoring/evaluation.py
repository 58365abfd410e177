"""From answers to a summary's scores, and the files that go with them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from volcano_ray.core.sample import Sample
from volcano_ray.eval.scoring import answers as answer_sets
from volcano_ray.eval.scoring.answers import ONLY, Outcomes
from volcano_ray.eval.scoring.cuts import was_cut
from volcano_ray.eval.scoring.statistics import Metrics, Unit, difference, intervals, measure
from volcano_ray.eval.scoring.task import Answers, Id, Task, Verdicts, json_lines
from volcano_ray.runs.folder import CASES_FILE, SCORES_FILE, RunFolder

OPTIONAL_KEYS = ("controls", "initial", "loop_effect", "variant", "variants")
Grader = Callable[[Answers], Verdicts]


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]
    units: list[Unit] | None  # None until the answers are judged
    task: Task
    samples: Sequence[Sample]
    answers: Mapping[str, Answers]
    cases: Callable[[], Iterable[dict[str, Any]]] = list  # for the report

    def save(self, folder: RunFolder) -> dict[str, Any]:
        """Writes the official answer files and each unit's score. Gives the summary's scores."""
        files = {
            "/".join(filter(None, ("official", variant, name))): content
            for variant, answers in self.answers.items()
            for name, content in self.task.export(self.samples, answers).items()
        }
        if self.units is not None:
            files[SCORES_FILE] = json_lines(unit._asdict() for unit in self.units)
            files[CASES_FILE] = json_lines(self.cases())
        for name, content in files.items():
            folder.write(name, [content])
        return self.scores


def evaluate(
    task: Task,
    samples: Sequence[Sample],
    variants: Mapping[str, Outcomes],
    grader: Grader | None = None,
    *,
    ablations: bool = False,
) -> Evaluation:
    """Scores each variant's answers. The headline scores are those of the first."""
    given = {name: answer_sets.texts(outcomes) for name, outcomes in variants.items()}
    if task.needs_judge and grader is None:
        return Evaluation({}, None, task, samples, given)

    @cache  # the final and the initial answers come again among the variants
    def judge_once(items: tuple[tuple[Id, str | None], ...]) -> Verdicts:
        return grader(dict(items)) if grader else {}

    def verdicts(answers: Answers) -> Verdicts:
        return judge_once(tuple(answers.items()))

    @cache
    def score_once(items: tuple[tuple[Id, str | None], ...]) -> list[Unit]:
        return list(task.units(samples, dict(items), judge_once(items)))

    def units(answers: Answers) -> list[Unit]:
        return score_once(tuple(answers.items()))

    def control(cheap: Answers, answers: Answers) -> dict[str, Any]:
        scores = _summarise(task, units(cheap))
        effect = paired(task.metrics, units(cheap), units(answers), task.shares)
        return {"metrics": scores["metrics"], "intervals": scores["intervals"], "effect": effect}

    def summary(answers: Answers, outcomes: Outcomes, with_controls: bool = True) -> dict[str, Any]:
        scores = _summarise(task, units(answers))
        initial = answer_sets.initial_answers(outcomes)
        if with_controls and (controls := task.controls(samples, answers, initial)):
            scores["controls"] = {name: control(cheap, answers) for name, cheap in controls.items()}
        if task.minds_cuts:
            said = {s.id: text for s in samples if (text := answers.get(s.id))}
            scores["cut"] = sum(was_cut(text, outcomes[id].trace) for id, text in said.items())
        return scores

    def cases() -> Iterator[dict[str, Any]]:
        for variant, outcomes in variants.items():
            # A judge is not paid to grade what no figure needs.
            sets = answer_sets.by_round(outcomes, only_the_ends=bool(grader) and not ablations)
            sets = sets if not grader or outcomes is first else sets[-1:]
            ends = [{unit.id: unit for unit in units(each)} for each in (*sets[:-1][:1], sets[-1])]
            yield from _cases(
                task, samples, variant, [(each, verdicts(each)) for each in sets], ends
            )

    first = next(iter(variants.values()))
    final = units(answer_sets.texts(first))
    scores = summary(answer_sets.texts(first), first)
    scores["shares"] = task.shares
    if caveat := task.caveat(samples):
        scores["caveat"] = caveat
    if initial := answer_sets.initial_answers(first):
        scores["initial"] = summary(initial, first, with_controls=False)
        scores["loop_effect"] = paired(task.metrics, units(initial), final, task.shares)
    compared = answer_sets.ablations(first) if ablations else given
    if ONLY not in compared:
        scored = {name: units(answers) for name, answers in compared.items()}
        baseline = next(iter(scored.values()))
        scores["variant"] = next(iter(variants)) or None
        scores["variants"] = {
            name: summary(compared[name], variants.get(name, first))
            | {"against_first": paired(task.metrics, baseline, each, task.shares)}
            | ({} if ablations else {"usage": _usage(variants[name])})
            for name, each in scored.items()
        }
    others = [*scores.get("variants", {}).values(), scores.get("initial", scores)]
    scores["most_unscored"] = max(each["unscored"] for each in (scores, *others))
    return Evaluation(scores, final, task, samples, given, cases)


def _cases(
    task: Task,
    samples: Sequence[Sample],
    variant: str,
    rounds: list[tuple[Answers, Verdicts]],
    ends: list[dict[str, Unit]],
) -> Iterator[dict[str, Any]]:
    """`ends` has the units of the initial answers, if any, and of the final ones."""
    verdicts, owners = rounds[-1][1], {str(s.id): task.unit_of(s) for s in samples}
    for units in zip(*(task.units_by_answer(samples, *each) for each in rounds), strict=True):
        last, right = units[-1], [unit.right for unit in units]
        replies = verdicts[last.id].replies if last.id in verdicts else ()
        case = {"id": last.id, "variant": variant, "groups": last.groups, "right": right}
        case |= {"reason": replies[-1] if replies else None, "headline": last.headline}
        case["unreadable"] = bool(last.counts.get("unreadable"))
        if (owner := owners.get(last.id)) in ends[-1]:
            case |= {"unit": owner, "unit_right": [each[owner].right for each in ends]}
        yield case


def paired(
    metrics: Metrics, before: Sequence[Unit], after: Sequence[Unit], shares: Collection[str] = ()
) -> dict[str, Any]:
    """Compares two sets of units, over the headline ones that both have scored."""
    earlier = {unit[:3]: unit for unit in before if unit.headline and unit.right is not None}
    later = [unit for unit in after if unit[:3] in earlier and unit.right is not None]
    if not later:
        return {"compared": 0, "metrics": {}, "fixed": 0, "broken": 0}
    return {
        "compared": len(later),
        **difference(metrics, [earlier[unit[:3]] for unit in later], later, shares),
    }


def _usage(outcomes: Outcomes) -> dict[str, int]:
    usage: Counter[str] = Counter()
    for outcome in outcomes.values():
        usage.update((outcome.trace or {}).get("usage", {}))
    return dict(usage)


def _summarise(task: Task, units: Sequence[Unit]) -> dict[str, Any]:
    metrics, shares = task.metrics, task.shares
    groups: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        for group in unit.groups:
            groups[group].append(unit)
    overall = [unit for unit in units if unit.headline]
    is_official = bool(units) and all(unit.official is not None for unit in units)

    def ours(some: Sequence[Unit]) -> dict[str, float]:
        return measure(metrics, (unit.counts for unit in some))

    def official(some: Sequence[Unit]) -> dict[str, float]:
        return measure(task.official_metrics, (unit.official or {} for unit in some))

    return {
        "metrics": ours(overall),
        "intervals": intervals(metrics, overall, shares) if overall else {},
        "groups": {name: ours(each) for name, each in groups.items()},
        "group_intervals": {
            name: intervals(metrics, each, shares) for name, each in groups.items()
        },
        "official": (official(overall) or None) if is_official else None,
        "official_groups": {n: official(each) for n, each in groups.items()}
        if is_official
        else None,
        **{
            name: int(sum(unit.counts.get(name, 0) for unit in units))
            for name in ("missing", "unreadable", "unscored")
        },
    }
