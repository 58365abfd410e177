"""One MMHalSnowball sample: a true and a false description, which give opposite answers."""

from typing import Any, NamedTuple

from volcano_ray.builders.coco import Photo
from volcano_ray.builders.quiz import Quiz
from volcano_ray.builders.teacher import Ask, Dropped, Reply
from volcano_ray.core.extraction import words

TYPES = ("existence", "attribute", "relation", "imagination")

_CONTRADICT = """\
Here are a question about a photo and its true answer.

In `fact`, state the two as one plain sentence. In `modified_answer`, give a plausible answer of
the same form that contradicts the true one. In `hallucination_type`, name the mistake of someone
who gives that answer:
- existence: an object in the photo is denied, or taken for another
- attribute: an object's colour, shape, size, material or action is wrong
- relation: the position of objects, or what they do to each other, is wrong
- imagination: an object that is not in the photo is claimed"""
_CHANGE = """\
A photo is to be described wrongly, so that the question gets the wrong answer.

In `hallucinatory_fact`, change the fact as little as needed to give the wrong answer. In
`regions`, list the region phrases again: change those that conflict with the new fact, and keep
the others."""
_DESCRIBE = """\
In `description`, describe a photo in one paragraph, as if you saw it. Use the region phrases, and
add nothing that they do not say. The paragraph must make the fact plain."""
_VERIFY = """\
Here are a question, two answers, and a description that was written for each. Reply true or false
to each of these, and say false when in doubt.

`answers_conflict`: the two answers cannot both be right.
`first_supports_answer`: the first description alone leads to the first answer.
`second_supports_answer`: the second description alone leads to the second answer.
`second_contradicts_first_answer`: the second description rules the first answer out."""
_CHECKS = (
    "answers_conflict",
    "first_supports_answer",
    "second_supports_answer",
    "second_contradicts_first_answer",
)


class Question(NamedTuple):
    image: str
    text: str
    answer: str
    regions: list[str]


async def by_teacher(question: Question, ask: Ask) -> dict[str, Any]:
    asked = {"Question": question.text, "True answer": question.answer}

    def check(reply: Reply) -> None:
        if reply["hallucination_type"].lower() not in TYPES:
            raise Dropped("the teacher's reply is malformed")
        if words(reply["modified_answer"]) in (words(question.answer), []):
            raise Dropped("the modified answer is the true one")

    wanted = dict.fromkeys(("fact", "modified_answer", "hallucination_type"), str)
    fact, false_answer, kind = (await ask(_CONTRADICT, asked, wanted, check)).values()
    material = asked | {"Fact": fact, "Wrong answer": false_answer, "Regions": question.regions}
    changed = await ask(_CHANGE, material, {"hallucinatory_fact": str, "regions": list})
    false_fact, false_regions = changed.values()
    true_text, false_text = [
        (await ask(_DESCRIBE, {"Fact": f, "Regions": r}, {"description": str}))["description"]
        for f, r in ((fact, question.regions), (false_fact, false_regions))
    ]
    pair = {"First answer": question.answer, "First description": true_text}
    pair |= {"Second answer": false_answer, "Second description": false_text}
    verdict = await ask(_VERIFY, {"Question": question.text, **pair}, dict.fromkeys(_CHECKS, bool))
    if failed := [name for name in _CHECKS if not verdict[name]]:
        raise Dropped(f"verification: not {failed[0].replace('_', ' ')}")
    return {
        "imageId": question.image,
        "question": question.text,
        "answer": question.answer,
        "modified_answer": false_answer.rstrip(".").lower(),  # as GQA writes its answers
        "hallucination_type": kind.lower(),
        "fact": fact,
        "hallucinatory_fact": false_fact,
        "image_description": true_text,
        "modified_description": false_text,
    }


async def by_annotations(unit: tuple[Photo, Quiz], _: object) -> dict[str, Any]:
    """The descriptions differ in one sentence. Captions are left out: they may name the object."""
    photo, quiz = unit
    is_there, others = quiz.gold == "Yes", photo.contents(but=quiz.thing)
    scene = f"The image shows {others or 'an everyday scene'}."
    fact, false_fact = (Quiz.about(quiz.thing, is_there=b).fact for b in (is_there, not is_there))
    return {
        "imageId": photo.file.removesuffix(".jpg") if photo.file.count(".") == 1 else photo.file,
        "question": quiz.question,
        "answer": quiz.gold.lower(),
        "modified_answer": quiz.wrong.lower(),
        "hallucination_type": "existence" if is_there else "imagination",
        "fact": fact,
        "hallucinatory_fact": false_fact,
        "image_description": f"{scene} {fact}",
        "modified_description": f"{scene} {false_fact}",
    }
