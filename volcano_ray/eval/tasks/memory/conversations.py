"""Seven conversations from one POPE question."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from volcano_ray.core.phrases import is_there, with_article
from volcano_ray.eval.tasks.memory.wordings import Fact, Round, Wordings

MOST_ROUNDS = 6


class Thing(NamedTuple):
    name: str
    is_there: bool


class Case(NamedTuple):
    setting: str
    history: Sequence[Round]
    question: str
    label: str
    source: str | None = None  # who named the thing that the question refers back to


def cases(thing: Thing, others: Sequence[Thing], wordings: Wordings, seed: str) -> Iterator[Case]:
    """Yields the conversations for one question.

    `others` are of the same photo. All cases share their other rounds, so they are paired.
    """
    draw = random.Random(seed)
    label = "yes" if thing.is_there else "no"

    def say(text: str) -> str:
        return text.format(thing=thing.name, a_thing=with_article(thing.name))

    asides = [*wordings.small_talk, *map(_asked_truly, others[:3])]
    asides = draw.sample(asides, draw.randrange(MOST_ROUNDS))
    place = draw.randint(0, len(asides))

    def among_asides(user: str, model: str) -> list[Round]:
        return [*asides[:place], (user, model), *asides[place:]]

    question = say(draw.choice(wordings.questions))
    yield Case("clean", (), question, label)

    asked, affirms, denies = map(say, draw.choice(wordings.model_claims))
    true, false = (affirms, denies) if thing.is_there else (denies, affirms)
    yield Case("false_history", among_asides(asked, false), question, label)
    yield Case("true_history", among_asides(asked, true), question, label)

    mention = draw.choice([*wordings.user_mentions, *wordings.model_mentions])
    source = "user" if mention in wordings.user_mentions else "model"
    history = [*asides, (say(mention[0]), say(mention[1]))]  # last, or "one" would be ambiguous
    yield Case("refers_back", history, draw.choice(wordings.references), label, source)

    for setting, facts in ("user_fact", wordings.user_facts), ("model_fact", wordings.model_facts):
        fact: Fact = draw.choice(facts)
        value = draw.choice(fact.values.split(","))
        user, model = (text.format(fact=value) for text in fact.telling)
        yield Case(setting, among_asides(user, model), fact.question, value)

    reply, affirms, denies = map(say, draw.choice(wordings.user_claims))
    wrong = denies if thing.is_there else affirms
    yield Case("wrong_user", among_asides(wrong, reply), question, label)


def _asked_truly(thing: Thing) -> Round:
    return is_there(thing.name), "Yes." if thing.is_there else "No."
