"""AMBER (Wang et al., 2023): descriptions, and yes or no on objects, attributes and relations."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, ClassVar

from volcano_ray.core import storage
from volcano_ray.core.chat import Turn
from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.phrases import SHORT_ANSWER, without_instruction
from volcano_ray.core.sample import Sample
from volcano_ray.data.formats import Row, read_text
from volcano_ray.data.photos import image_stem
from volcano_ray.data.questions import Questions
from volcano_ray.data.tables import read_rows
from volcano_ray.eval.scoring.statistics import Totals, Unit, ratio
from volcano_ray.eval.scoring.task import Answers, Id, Task, Verdicts, file_in, json_file, need
from volcano_ray.methods.claims.tagging import read_sentences
from volcano_ray.methods.claims.vocabulary import singulars

_GROUPS = {
    "generative": ["descriptions"],
    "discriminative-hallucination": ["existence"],
    "discriminative-attribute-state": ["attribute", "state"],
    "discriminative-attribute-number": ["attribute", "number"],
    "discriminative-attribute-action": ["attribute", "action"],
    "discriminative-relation": ["relation"],
    "relation": ["relation"],
}
_IRREGULAR = {"children": "child", "mice": "mouse", "geese": "goose"}
_OFFICIAL_START = 0.001  # of every denominator in the published script


class Amber(Task):
    max_new_tokens = 512
    takes = ("subtasks",)
    columns: ClassVar = {"id": "id", "image": "image", "question": "query"}
    shares = ("accuracy", "precision", "recall", "f1", "chair", "cover", "hal", "cog")
    answer_columns = ("response", "text")
    _vocabulary: Vocabulary

    def read(self, with_images: bool) -> Questions:
        names = ("query/query_all.json", "data/query/query_all.json", "query_all.json")
        folder = os.path.dirname(file := self.data_file(*names))
        folder = folder.removesuffix("/query")
        truths = {
            str(*need(r, "id")): r for r in read_rows(file_in(folder, "annotations.json"), ())
        }
        self._vocabulary = Vocabulary(folder)
        known = set(chain(*_GROUPS.values()))
        wanted = {name.strip() for name in (self.sources.subtasks or "").split(",")} - {""}
        if wanted - known:
            raise InputError(f"--subtasks takes some of {', '.join(sorted(known))}")

        def chosen() -> Iterator[tuple[Sample, str]]:
            for row in self.rows(file):
                id, image, query = map(str, need(row, "id", "image", "query"))
                if id not in truths:
                    raise InputError(f"{row.place}: annotations.json has no id {id}")
                kind, truth = need(truths[id], "type", "truth")
                if kind not in _GROUPS:
                    raise InputError(f"{truths[id].place}: {kind!r} is not one of AMBER's types")
                if not wanted or wanted.intersection(_GROUPS[kind]):
                    text = query if kind == "generative" else f"{query}\n{SHORT_ANSWER}"
                    columns = {"image": image, "question": query, "type": kind, "label": truth}
                    columns["hallu"] = truths[id].cells.get("hallu")
                    yield Sample(id, (Turn("user", text, (image,)),), columns=columns), row.place

        questions = Questions(self.image_folder(f"{folder}/annotations.json"))
        for each in islice(chosen(), self.sources.limit):
            questions.add(*each)
        return questions

    def identify(self, samples: Sequence[Sample], rows: Sequence[Row]) -> Iterator[list[Id]]:
        by_id, by_content = {sample.id: sample for sample in samples}, defaultdict(list)
        for sample in samples:
            by_content[_content(sample.columns)].append(sample.id)
        for row in rows:
            if "index" in row.cells:  # VLMEvalKit has numbers of its own
                need(row, "image", "question")
                yield by_content[_content(row.cells)]
            elif isinstance(row.cells.get("doc_id"), int) and "question_id" not in row.cells:
                yield [_by_place(row, by_id)]
            else:
                yield [str(*need(row, "question_id" if "question_id" in row.cells else "id"))]

    def answered(self, samples: Sequence[Sample], answers: Answers) -> Sequence[Sample]:
        """The published script takes any subset."""
        return [sample for sample in samples if sample.id in answers]

    def units(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterator[Unit]:
        for sample in samples:
            row, answer = sample.columns, answers.get(sample.id)
            groups = _GROUPS[row["type"]]
            if row["type"] == "generative":
                counts = self._vocabulary.counts(answer or "", row["label"], row["hallu"] or [])
                yield Unit.of(sample, groups, not counts["with_false"], counts, {})
                continue
            said = read_yes_no(answer, row["question"])
            counts = _yes_no_counts(row["label"], said)
            if said is None:  # it counts as the wrong word
                counts["missing" if answer is None else "unreadable"] = 1
                counts["said no"] = int(row["label"] == "yes")
            official = _yes_no_counts(row["label"], {"Yes": "yes", "No": "no"}.get(answer or ""))
            official["existence"] = int(groups == ["existence"])
            yield Unit.of(sample, groups, said == row["label"], counts, official)

    @staticmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        """No is the positive class."""
        unless_unasked = ratio(0, totals["asked"])  # adds 0, or makes a figure unknown
        hits, claimed, due = totals["right no"], totals["said no"], totals["is no"]
        return {
            "accuracy": ratio(totals["right"], totals["asked"]),
            "precision": ratio(hits, claimed, empty=0) + unless_unasked,
            "recall": ratio(hits, due, empty=0) + unless_unasked,
            "f1": ratio(2 * hits, claimed + due, empty=0) + unless_unasked,
            "chair": ratio(totals["false"], totals["nouns"], empty=0) + ratio(0, totals["texts"]),
            "cover": ratio(totals["found"], totals["true"]),
            "hal": ratio(totals["with_false"], totals["texts"]),
            "cog": ratio(totals["likely found"], totals["likely"]),
        }

    def official_metrics(self, totals: Totals) -> dict[str, Any]:
        """The script rounds to a tenth of a percent, and takes F1 from the rounded figures."""

        def rounded(part: float, whole: float) -> float:
            return round(part / whole * 100, 1) / 100

        if not totals["asked"]:
            return {}
        precision, recall = (
            rounded(totals["right no"], totals[whole] + _OFFICIAL_START)
            for whole in ("said no", "is no")
        )
        added = 0.001 if totals["existence"] == totals["asked"] else 0.0001
        return {
            "accuracy": rounded(totals["right"], totals["asked"] + _OFFICIAL_START),
            "precision": precision,
            "recall": recall,
            "f1": rounded(2 * precision * recall, precision + recall + added),
        }

    def caveat(self, samples: Sequence[Sample]) -> str | None:
        if all(sample.columns["type"] != "generative" for sample in samples):
            return None
        return (
            "chair, cover, hal and cog are approximate, and not in `official`: the published "
            "script also accepts words with similar vectors, and has another tagger."
        )

    def export(self, samples: Sequence[Sample], answers: Answers) -> dict[str, bytes]:
        records = [{"id": int(s.id), "response": answers.get(s.id) or ""} for s in samples]
        return {"amber_responses.json": json_file(records)}


class Vocabulary:
    """The objects that AMBER knows, each with the words that may stand for it."""

    def __init__(self, folder: str) -> None:
        self._alternatives: dict[str, list[str]] = {}
        for row in read_rows(file_in(folder, "relation.json"), ()):
            self._alternatives |= row.cells
        self._safe = set(read_text(storage.absolute(f"{folder}/safe_words.txt")).split())
        words = chain(self._alternatives, *self._alternatives.values())
        self._spellings = {word.lower(): word for word in words}

    def counts(self, text: str, true: list[str], likely: list[str]) -> Counter[str]:
        nouns = list(self._nouns(text))
        claimed = [noun for noun in nouns if noun not in self._safe]
        false = [noun for noun in claimed if self._match(noun, true) is None]
        counts = Counter(texts=1, nouns=len(nouns), false=len(false), with_false=int(bool(false)))
        counts.update(true=len(true), found=len({self._match(n, true) for n in claimed} - {None}))
        counts["likely"] = len(likely)
        counts["likely found"] = len({self._match(noun, likely) for noun in false} - {None})
        if not text.strip():  # saying nothing must not pass for saying nothing false
            counts.update(missing=1, with_false=1)
        return counts

    def _match(self, noun: str, objects: list[str]) -> str | None:
        """As published, a noun stands first for an object that lists it as an alternative."""
        listing = (each for each in objects if noun in self._alternatives.get(each, ()))
        return next(listing, noun if noun in objects else None)

    def _nouns(self, text: str) -> Iterator[str]:
        for word in chain(*(sentence.words for sentence in read_sentences(text))):
            if word.tag.startswith(("NN", "NP")):
                forms = singulars(_IRREGULAR.get(word.lower, word.lower)) & self._spellings.keys()
                yield from (self._spellings[max(forms, key=len)],) if forms else ()


def _yes_no_counts(label: str, said: str | None) -> Counter[str]:
    counts = {
        "asked": True,
        "right": said == label,
        "is no": label == "no",
        "said no": said == "no",
    }
    return Counter({**counts, "right no": said == label == "no"})


def _content(row: Mapping[str, Any]) -> tuple[str, str]:
    return image_stem(str(row["image"])), without_instruction(str(row["question"]))


def _by_place(row: Row, by_id: Mapping[Id, Sample]) -> str:
    """lmms-eval's log of the descriptions has no ids, but its labels confirm their order."""
    id = str(row.cells["doc_id"] + 1)
    if id in by_id and not all(
        each in str(row.cells.get("label")) for each in by_id[id].columns["label"]
    ):
        raise InputError(f"{row.place} has no id, and its label is not that of AMBER's {id}")
    return id
