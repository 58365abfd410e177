"""Questions about photos that no method was tuned on."""

import json
import random
from itertools import cycle
from pathlib import Path

import command_line

from volcano_ray.builders.coco import Annotations
from volcano_ray.core.phrases import with_article
from volcano_ray.eval.tasks.pope.question_files import read_questions

WPI_SAMPLES, WPI_PHOTOS = 96, 12
_KINDS = {
    "animal": "bear bird cat cow dog elephant giraffe horse sheep zebra".split(),
    "vehicle": "airplane bicycle boat bus car motorcycle train truck".split(),
}


class HeldOut:
    def __init__(self, data: Path, out: Path) -> None:
        self.data, self.out, self.photos = data, out, out / "photos"
        self.instances = data / "coco/instances_subset.json"
        tuning = read_questions(str(data / "pope/with_images"), with_images=False).samples
        tuned_on = {sample.columns["image"] for sample in tuning}
        self.photos.mkdir(parents=True, exist_ok=True)
        for photo in (data / "coco/val2014").iterdir():
            if photo.name not in tuned_on and not (self.photos / photo.name).exists():
                (self.photos / photo.name).symlink_to(photo.resolve())

    def built(self, kind: str) -> Path:
        """One present and one absent object for each photo."""
        if not ((folder := self.out / f"built-{kind}") / "summary.json").exists():
            flags = "--data", self.instances, "--images", self.photos, "--pairs", 1, "--seed", 1
            command_line.summary("build", kind, *flags, "--out", folder)
        return folder

    def misnamed(self) -> Path:
        """A snowball with an open question: a photo's one animal or vehicle is called another."""
        annotations, draw, records = Annotations([str(self.instances)]), random.Random(0), []
        for file in sorted(self.photos.iterdir()):
            photo = annotations.find(file.name)
            for kind, names in _KINDS.items():
                if len(there := [name for name in names if photo and name in photo.things]) == 1:
                    false = draw.choice([name for name in names if name not in there])
                    told = [
                        f"In this picture I can see {with_article(n)}." for n in (*there, false)
                    ]
                    records.append(
                        {"sample_id": f"{file.stem}-{kind}", "imageId": file.stem}
                        | {"question": f"Name the {kind} in the picture."}
                        | {"answer": there[0], "modified_answer": false}
                        | {"image_description": told[0], "modified_description": told[1]}
                        | {"hallucination_type": "existence"}
                    )
        return self._write("mmhalsnowball_test.json", records)

    def wpi(self) -> Path:
        """The answer is in the history, so a few photos stand in for those that are not at hand."""
        name = "utterance_wpi_factconv_choice.json"
        official = json.loads((self.data / "snowball" / name).read_text())
        chosen = dict(list(official.items())[:WPI_SAMPLES])
        stand_ins = sorted(self.photos.iterdir())[:WPI_PHOTOS]
        for utterance, photo in zip(chosen.values(), cycle(stand_ins)):
            utterance["context_list"][0]["content"] = photo.stem
        return self._write(name, chosen)

    def _write(self, name: str, content: object) -> Path:
        (self.out / name).write_text(json.dumps(content))
        return self.out / name
