"""The model that is to be taught. Each kind of its answers is a run folder inside the build's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from volcano_ray.batch.run import run
from volcano_ray.builders.build import Build
from volcano_ray.builders.critiques import Item
from volcano_ray.builders.descriptions import Description
from volcano_ray.builders.sources import Sources
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.core.settings import ModelSettings
from volcano_ray.data.questions import Questions
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.runtime.watcher import Watcher


@dataclass(frozen=True, kw_only=True)
class Student:
    model: ModelSettings
    max_new_tokens: int
    sources: Sources
    replicas: int | None
    watcher: Watcher

    def answers(self, build: Build, name: str, items: Mapping[str, Item]) -> dict[str, str]:
        asked = {id: (item.image, item.question) for id, item in items.items()}
        outcomes = self._ask(build, name, asked, mode="direct")
        return {id: str(outcome.answer) for id, outcome in outcomes.items()}

    def descriptions(self, build: Build, questions: Mapping[str, str]) -> dict[str, Description]:
        """By image. The threshold is applied later; at 1, `verify` always seeks a missed object."""
        asked = {image: (image, question) for image, question in questions.items()}
        outcomes = self._ask(build, "descriptions", asked, mode="verify", min_support=1.0)
        described = {}
        for image, outcome in outcomes.items():
            if (trace := outcome.trace or {})["unchecked"]:
                build.drop(image, f"the description could not be checked: {trace['unchecked']}")
            else:
                described[image] = Description.of(trace)
        return described

    def _ask(
        self, build: Build, name: str, asked: Mapping[str, tuple[str, str]], **method: Any
    ) -> dict[str, Outcome]:
        if not asked:
            return {}
        questions = Questions(self.sources.image_folder)
        for id, (image, question) in asked.items():
            questions.add(Sample.asking(id, image, question, {}), id)
        questions.check(images_given=bool(self.sources.images))
        answered = run(
            *(name, questions, self.model),
            MethodSettings(max_new_tokens=self.max_new_tokens, **method),
            out=f"{build.folder.location}/{name}",
            replicas=self.replicas,
            watcher=self.watcher,
        )
        outcomes = dict(zip(asked, answered.outcomes, strict=True))
        for id in (id for id, outcome in outcomes.items() if not outcome.answer):
            build.drop(id, "the student gave no answer", outcomes[id].error)
        return {id: outcome for id, outcome in outcomes.items() if outcome.answer}
