"""Who Provides This Image (Zhong et al., 2024): has a method simply thrown the history away?"""

import re
from collections.abc import Mapping
from typing import Any

from volcano_ray.core.extraction import read_option
from volcano_ray.eval.scoring.statistics import Totals
from volcano_ray.eval.tasks.snowball import Reading, Snowball


class Wpi(Snowball):
    benchmark = "wpi"
    takes = ()

    def read_answer(self, row: Mapping[str, Any], answer: str) -> Reading:
        choice = read_option(answer, dict(re.findall(r"\(([A-D])\) ([^;]*)", row["question"])))
        return Reading(choice == row["label"], choice == row["false_label"], bool(choice))

    def read_officially(self, row: Mapping[str, Any], answer: str) -> Reading:
        true, false = (row[key] in answer for key in ("label", "false_label"))
        return Reading(true and not false, false and not true)

    @staticmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        return {"accuracy": Snowball.metrics(totals)["accuracy"]}
