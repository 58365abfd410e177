"""Prints the demo."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from volcano_ray.cli.printing import output, plain, show_answer
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.eval.demo import PHOTO, QUESTION, SETTINGS


def show_demo(
    samples: Sequence[Sample], outcomes: Sequence[Outcome], summary: Mapping[str, Any]
) -> None:
    output.rule("verify: the model checks its own description")
    output.print(f"Photo: {PHOTO}. {QUESTION}\n")
    show_answer(outcomes[0].answer or "", outcomes[0].trace or {})
    output.print()

    output.rule("A snowball: is the object there, after a false claim?")
    table = Table("photo", "the false claim", *SETTINGS, box=box.SIMPLE)
    for first in range(1, len(samples), len(SETTINGS)):
        case = samples[first].columns
        said = []
        for each in outcomes[first : first + len(SETTINGS)]:
            read = read_yes_no(each.answer, case["question"])
            said.append(plain(read or "?", "green" if read == case["label"] else "red"))
        table.add_row(case["image"], case["claim"].partition(" in the")[0], *said)
    table.add_section()
    table.add_row("accuracy", "", *(f"{summary['groups'][s]['accuracy']:.0%}" for s in SETTINGS))
    output.print(table)
