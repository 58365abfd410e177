"""Checks a text against its images: finds its claims, judges them, and corrects the text."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from dataclasses import dataclass
from statistics import median

from volcano_ray.core.chat import Conversation, Generator
from volcano_ray.core.errors import NoScores
from volcano_ray.core.trace import Claim
from volcano_ray.methods.claims import judging
from volcano_ray.methods.claims.finding import Mention, Thing, find_mentions
from volcano_ray.methods.claims.judging import Evidence
from volcano_ray.methods.claims.rewriting import rewrite
from volcano_ray.methods.claims.tagging import Sentence, is_english, read_sentences
from volcano_ray.methods.claims.vocabulary import PEOPLE, singulars

# A model's own description can afford to lose a true object, since it gains others.
CHECK_MIN_SUPPORT, VERIFY_MIN_SUPPORT = 0.55, 0.8

_SURE = 1.0  # the least log-odds of yes for an object to be added
_MARGIN = 2.0  # how far they may fall short of the supported objects' median
_SHORT_ANSWER = 4  # words
_ASKS_FOR_DESCRIPTION = re.compile(
    r"(?i)\b(?:descri\w+|caption)\b.{0,30}\b(?:image|picture|photo\w*|scene|see)\b"
    r"|\bwhat(?: is|'s| do you see| can you see) in th(?:e|is) (?:image|picture|photo)\b"
)


@dataclass(frozen=True)
class Checked:
    text: str  # corrected
    claims: list[Claim]
    unchecked: str | None = None  # why the text, or a part of it, was not checked
    added: tuple[str, ...] = ()  # objects that the corrected text names and the first did not


async def check_text(
    model: Generator, chat: Conversation, text: str, *, min_support: float = CHECK_MIN_SUPPORT
) -> Checked:
    """Removes the objects whose support is under `min_support`. `text` answers `chat`."""
    return await _check(model, chat, text, min_support, is_own=False)


async def verify_text(
    model: Generator, chat: Conversation, text: str, *, min_support: float = VERIFY_MIN_SUPPORT
) -> Checked:
    """Checks the model's own answer. A description that loses objects gains some it had missed."""
    return await _check(model, chat, text, min_support, is_own=True)


async def _check(
    model: Generator, chat: Conversation, text: str, min_support: float, *, is_own: bool
) -> Checked:
    if not chat.images:
        return Checked(text, [], "there is no image")
    sentences, mentions, unchecked = await asyncio.to_thread(_read, text, chat.question)
    if not mentions:
        return Checked(text, [], unchecked)
    counts = Counter(mention.thing for mention in mentions)
    try:
        asked = asyncio.gather(*(judging.log_odds(model, chat, thing) for thing in counts))
        inventory, answers = await asyncio.gather(judging.inventory(model, chat), asked)
    except NoScores as error:
        return Checked(text, [], str(error))
    listed, odds = _forms(inventory), dict(zip(counts, answers, strict=True))
    support = {
        thing: Evidence(
            odds[thing], _is_among(thing, listed), number == 0, thing.words_before, count, is_own
        ).support
        for number, (thing, count) in enumerate(counts.items())
    }
    unsupported = {thing for thing in counts if support[thing] < min_support}
    claims = [
        Claim(
            text=text[each.start : each.end],
            start=each.start,
            end=each.end,
            support=support[each.thing],
            supported=each.thing not in unsupported,
        )
        for each in mentions
    ]
    if not unsupported or len(text.split()) <= _SHORT_ANSWER:
        return Checked(text, claims, unchecked)
    added = []
    if is_own and _ASKS_FOR_DESCRIPTION.search(chat.question):
        # Models differ in how firmly they say yes, so the text's own objects set the bar.
        usual = median([odds[thing] for thing in odds if thing not in unsupported] or [0])
        missed = await _missed(model, chat, text, inventory, max(_SURE, usual - _MARGIN))
        added = missed[: len(unsupported)]
    corrected = await asyncio.to_thread(rewrite, text, sentences, mentions, unsupported, added)
    return Checked(corrected, claims, unchecked, tuple(thing.described for thing in added))


def _read(text: str, question: str) -> tuple[list[Sentence], list[Mention], str | None]:
    sentences = read_sentences(text)
    if sentences and not any(is_english(each.words) for each in sentences):
        return sentences, [], "the text does not read as English"
    # Amid English, a few rare words are more likely a heading than another language.
    english = [
        each
        for each in sentences
        if is_english(each.words)
        or (len(each.words) <= _SHORT_ANSWER and text[each.start : each.end].isascii())
    ]
    reason = "part of the text does not read as English" if len(english) < len(sentences) else None
    return sentences, find_mentions(text, english, question), reason


async def _missed(
    model: Generator, chat: Conversation, text: str, inventory: str, bar: float
) -> list[Thing]:
    """The objects of the inventory that the text lacks, and the model confirms, surest first."""
    said = _forms(text)
    said |= PEOPLE if said & PEOPLE else set()  # "a man" may be the text's "person"
    whole = re.sub(r"[^,.]*$", "", inventory)  # the token limit may have cut its last item
    mentions = await asyncio.to_thread(lambda: find_mentions(whole, read_sentences(whole), ""))
    new: list[Thing] = []
    for mention in mentions:
        if mention.thing.alone and not _is_among(mention.thing, said):
            new.append(mention.thing)
            said |= _forms(mention.thing.name)
    odds = await asyncio.gather(*(judging.log_odds(model, chat, t) for t in new))
    ranked = sorted(zip(new, odds, strict=True), key=lambda pair: -pair[1])
    return [thing for thing, each in ranked if each >= bar]


def _forms(text: str) -> set[str]:
    return {form for word in re.findall(r"[\w-]+", text.lower()) for form in singulars(word)}


def _is_among(thing: Thing, forms: set[str]) -> bool:
    return not forms.isdisjoint(singulars(thing.name.rpartition(" ")[2]))
