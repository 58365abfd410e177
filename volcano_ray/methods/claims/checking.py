"""Checks a text against its images: finds its claims, judges them, and corrects the text."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from dataclasses import dataclass

from volcano_ray.core.chat import Conversation, Generator
from volcano_ray.core.errors import NoScores
from volcano_ray.core.trace import Claim
from volcano_ray.methods.claims import judging
from volcano_ray.methods.claims.finding import Mention, Thing, find_mentions
from volcano_ray.methods.claims.judging import Evidence, Inventory
from volcano_ray.methods.claims.rewriting import rewrite
from volcano_ray.methods.claims.tagging import Sentence, is_english, read_sentences
from volcano_ray.methods.claims.vocabulary import PEOPLE, forms_in, singulars

# A long description can afford to lose a true object, and a caption cannot.
CHECK_MIN_SUPPORT, VERIFY_MIN_SUPPORT = 0.5, 0.8

_SURE = 1.0  # the least log-odds of yes for an object to be added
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
    """Checks the model's own answer. A description that loses objects may gain a missed one."""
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
    listed = forms_in(inventory.text)
    support = {
        thing: Evidence(
            log_odds=answers[number],
            usual_yes=inventory.first_log_odds,
            is_listed=_is_among(thing, listed),
            is_first=number == 0,
            is_plural=thing.is_plural,
            words_before=thing.words_before,
            mentions=count,
        ).support(is_own=is_own)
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
    describes = is_own and _ASKS_FOR_DESCRIPTION.search(chat.question)
    added = _missed(text, inventory) if describes else []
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


def _missed(text: str, inventory: Inventory) -> list[Thing]:
    """The inventory's first object, if the text lacks it. Later ones are too often false."""
    said, thing = forms_in(text), inventory.first
    said |= PEOPLE if said & PEOPLE else set()  # "a man" may be the text's "person"
    is_new = thing and thing.alone and not _is_among(thing, said)
    return [thing] if thing and is_new and inventory.first_log_odds >= _SURE else []


def _is_among(thing: Thing, forms: set[str]) -> bool:
    return not forms.isdisjoint(singulars(thing.name.rpartition(" ")[2]))
