"""A task: volcano-ray eval examples/counting.py:Counting --data counting.jsonl"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from volcano_ray.eval.scoring import Questions, Sample, Task, Unit, need, ratio, read_rows


class Counting(Task):
    """Rows have `image`, `things` and `count`."""

    max_new_tokens = 8

    def read(self, with_images: bool) -> Questions:
        file = self.data_file("counting.jsonl")
        questions = Questions(self.image_folder(file))
        for number, row in enumerate(list(read_rows(file, ()))[: self.sources.limit]):
            image, things, count = need(row, "image", "things", "count")
            question = f"How many {things} are there? Answer with digits."
            questions.add(Sample.asking(str(number), image, question, {"label": count}), row.place)
        return questions

    def units(self, samples: Sequence[Sample], answers: Mapping, verdicts: Any) -> Iterator[Unit]:
        for sample in samples:
            answer = answers.get(sample.id)
            right = re.findall(r"\d+", answer or "")[:1] == [str(sample.columns["label"])]
            counts = {"asked": 1, "right": right, "missing": answer is None}
            yield Unit.of(sample, groups=[], right=right, counts=counts)

    @staticmethod
    def metrics(totals: Mapping) -> dict[str, Any]:
        return {"accuracy": ratio(totals["right"], totals["asked"])}
