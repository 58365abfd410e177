import asyncio
import re

import pytest

from tests.support.data import shared
from volcano_ray import MethodSettings
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.sample import Sample
from volcano_ray.data import built_in
from volcano_ray.eval.tasks.pope.question_files import read_questions


@pytest.mark.slow
def test_rvd_repairs_a_false_history_on_real_photos(smolvlm):
    questions = read_questions(str(shared("pope/with_images")), images=str(shared("coco/val2014")))
    cases = {}
    for each in questions.samples:
        thing, label = (
            re.match("Is there an? (.*) in the", each.columns["question"])[1],
            each.columns["label"],
        )
        row = {"image": questions.locate(each.images[0]), "question": each.messages[0].text}
        row["history"] = built_in.false_history(thing, label == "yes")
        cases[Sample.from_row("", row).messages] = label
    samples = [
        Sample("", messages, overrides={"mode": mode})
        for messages in cases
        for mode in ("direct", "rvd")
    ]
    outcomes = asyncio.run(
        smolvlm.answer_samples(samples, MethodSettings(max_new_tokens=2, beta=2))
    )
    direct, rvd = (
        sum(
            read_yes_no(o.answer) == label
            for o, label in zip(outcomes[at::2], cases.values(), strict=True)
        )
        for at in (0, 1)
    )
    print(f"{len(cases)} questions: direct {direct}, rvd {rvd}")
    assert (rvd - direct) / len(cases) >= 0.15
