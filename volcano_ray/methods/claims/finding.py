"""Finds the objects that a text says are in the image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from volcano_ray.core.extraction import read_yes_no
from volcano_ray.methods.claims.phrases import Phrase, clauses, is_plural, noun_phrases
from volcano_ray.methods.claims.tagging import Sentence, Word
from volcano_ray.methods.claims.vocabulary import first_mention, is_measure, names_object, singulars


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\S)(?:{'|'.join(patterns)})(?!\S)")


# These are matched against a clause's words in lower case, with one space between them.
_OPEN_TO_CLAUSE_END = _any_of(
    "no|not(?! only)|n't|cannot|never|neither|nor|none|nothing|unable|lack(?:s|ing)?|absence",
    "devoid|free of|may|might|could|would|should|maybe|perhaps|possibly|probably|likely|presumably",
    "seem(?:s|ingly)?|appears? (?:to|that|as)|looks? (?:like|as|to)|if|whether|unless|either",
    "suggest(?:s|ing)?|impl(?:y|ies|ying)|i (?:think|guess|believe)|unclear|possible|as though",
    "typical(?:ly)?|usually|often|common(?:ly)?|used (?:for|to|in|by|as)|designed (?:for|to)",
)
_OPEN_TO_VERB = _any_of(
    "without|instead of|rather than|than|like|unlike|resembl(?:es?|ing)|reminiscent|similar to",
    r"as \S+ as(?<! well as)|(?:size|shape|colou?r) of (?=an? )\S+|wait(?:s|ing)? for",
)
_DENIED = re.compile(
    r"(?:is|are|was|were|can|do|does) (?:not|n't) (?:be )?"
    r"(?:visible|present|seen|shown|there|here|appear|in (?:the|this) (?:image|picture|photo))"
    r"|(?:is|are) (?:absent|missing|nowhere|out of)|cannot be|ca n't be"
)
_DOUBTED = _any_of("may|might|could|seems?|appears? to|(?:is|are) (?:probably|possibly|likely)")
_IDIOMS = _any_of(
    "cats and dogs|elephant in the room|birds? ?'s?(?: -)? eye|lion 's share|icing on the cake",
    "cherry on top|food for thought|feast for|cup of tea for|fish out of water|sore thumb",
    r"steals? the \S+|a piece of cake(?= (?:to|for) )|couch potato|tip of the iceberg",
)
_GIVES_REASON = ("as", "because", "since", "given", "judging", "with")
_DEFINITE = ("the", "this", "that", "these", "those", "both", "each")


@dataclass(frozen=True)
class Thing:
    """An object, as the text first names it."""

    name: str  # "fire truck"
    described: str  # "red fire truck": with the one word before, if that is an adjective
    is_plural: bool
    alone: str  # how another sentence can name it; empty if it is part of something else
    words_before: int  # in the text

    @property
    def asked(self) -> str:
        return self.name if self.is_plural else first_mention(self.name)


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    thing: Thing


def find_mentions(text: str, sentences: Sequence[Sentence], question: str) -> list[Mention]:
    """Leaves out what the text denies, doubts, asks, quotes or only compares something to."""
    mentions: list[Mention] = []
    things: dict[str, Thing] = {}  # by name, and by last word for "the truck"
    answered: set[str] = set()
    presupposed: list[tuple[int, int, list[str]]] = []
    words_before = 0
    for number, sentence in enumerate(sentences):
        words = sentence.words
        phrases = [each for each in noun_phrases(words) if _is_object(words, each)]
        if number == 0 and _is_verdict(text[sentence.start : sentence.end], question):
            # The model has just been asked about these, and its yes or no stands.
            answered = {form for each in phrases for form in singulars(words[each.end - 1].lower)}
        unasserted = set(_unasserted(words))
        for phrase in phrases:
            nouns = words[phrase.nouns : phrase.end]
            name, head = " ".join(noun.lower for noun in nouns), nouns[-1]
            is_definite = words[phrase.start].lower in _DEFINITE
            keys = [*sorted(singulars(name)), *([f"the {name}"] if is_definite else [])]
            if answered & singulars(head.lower):
                continue
            is_part = words[phrase.start].lower == "its"
            if is_part or phrase.nouns in unasserted or _is_withdrawn(words, phrase, is_definite):
                if is_definite or is_part:
                    presupposed.append((nouns[0].start, head.end, keys))
                continue
            thing = _first(things, keys) or _thing(words, phrase, words_before)
            things |= dict.fromkeys((*singulars(name), f"the {head.lower}"), thing)
            mentions.append(Mention(nouns[0].start, head.end, thing))
        words_before += len(words)
    # "It seems that the fork is old" counts, if the text is sure of the fork elsewhere.
    mentions += (Mention(a, b, t) for a, b, keys in presupposed if (t := _first(things, keys)))
    return sorted(mentions, key=lambda mention: mention.start)


def _first(things: dict[str, Thing], keys: list[str]) -> Thing | None:
    return next((things[key] for key in keys if key in things), None)


def _thing(words: Sequence[Word], phrase: Phrase, words_before: int) -> Thing:
    name = " ".join(word.lower for word in words[phrase.nouns : phrase.end])
    leading, plural = words[phrase.start : phrase.nouns], is_plural(words[phrase.end - 1])
    described = f"{leading[-1].lower} {name}" if leading and leading[-1].tag == "AJ0" else name
    is_owned = any(word.tag in ("POS", "DPS") for word in leading)
    alone = "" if is_owned else described if plural else first_mention(described)
    return Thing(name, described, plural, alone, words_before + phrase.nouns)


def _is_verdict(sentence: str, question: str) -> bool:
    return bool(question or re.match(r"(?i)\W*(?:yes|no)\b", sentence)) and bool(
        read_yes_no(sentence, question)
    )


def _is_object(words: Sequence[Word], phrase: Phrase) -> bool:
    head = words[phrase.end - 1]
    following = words[phrase.end].lower if phrase.end < len(words) else ""
    before = " ".join(word.lower for word in words[max(phrase.start - 2, 0) : phrase.start])
    is_activity = head.lower.endswith("ing") and words[phrase.start].tag != "AT0"
    return (
        names_object(head.lower, in_compound=phrase.end - phrase.nouns > 1)
        and head.text[0].isalpha()
        and not (following == "of" and is_measure(head.lower))
        and not is_activity
        and before not in ("made of", "made from")
    )


def _unasserted(words: Sequence[Word]) -> Iterator[int]:
    """The indexes of the words that a question, a negation, a hedge or a comparison covers."""
    if words[-1].text == "?":
        yield from range(len(words))
    for start, end in clauses(words):
        clause = " ".join(word.lower.replace(" ", "") for word in words[start:end])
        for pattern in (_OPEN_TO_CLAUSE_END, _OPEN_TO_VERB, _IDIOMS):
            for match in pattern.finditer(clause):
                first, last = (start + clause.count(" ", 0, at) for at in match.span())
                if pattern is _IDIOMS:
                    yield from range(first, last + 1)
                    continue
                for at in range(last, end):
                    stops = words[at].is_finite_verb or words[at].text == ","
                    is_reason = words[at - 1].text == "," and words[at].lower in _GIVES_REASON
                    if at > last and (is_reason or (stops and pattern is _OPEN_TO_VERB)):
                        break
                    yield at


def _is_withdrawn(words: Sequence[Word], phrase: Phrase, is_definite: bool) -> bool:
    """Whether what follows takes it back: "a dog is not visible", "a cat may be there"."""
    rest = " ".join(word.lower for word in words[phrase.end : phrase.end + 6])
    return bool(_DENIED.match(rest) or (not is_definite and _DOUBTED.match(rest)))
