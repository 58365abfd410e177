"""Cuts one object out of a sentence: as a list's item, or with the phrase or clause around it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from volcano_ray.methods.claims.phrases import (
    Phrase,
    clause_at,
    first_pronoun,
    is_plural,
    noun_phrases,
    starts_clause,
)
from volcano_ray.methods.claims.tagging import QUOTE, Word
from volcano_ray.methods.claims.vocabulary import first_mention, is_measure, is_vague, names_object

_COMMA, _AND = Word(",", "PUN", before=""), Word("and", "CJC")
_LONGEST = 100  # words; a longer sentence is a model repeating itself, and slow to cut
_FULL_STOP = Word(".", "PUN", before="")
_SEPARATORS = ([","], ["and"], ["or"], [",", "and"], [",", "or"])
_BEFORE_LIST = ("with", "including", "as", "like", "of", "by", ":", ",", "also")
_OPENS_MODIFIER = ("DTQ", "PNQ", "CJT", "VVG", "VVN", "VVD")
_OPENS_CLAUSE = ("DTQ", "PNQ", "CJT", "CJS", "AVQ")
_STARTS_PREPOSITION = ("next", "close", "adjacent", "along", "such", "out", "away", "due")
_NEEDS_NO_OBJECT = re.compile(
    r"(?:stand|sitt|walk|runn|smil|fly|graz|sleep|eat|play|rest|swimm|jump|work)ing|parked"
    r"|stands|sits|visible|outside|outdoors|together"
)
_AWAITS_PREDICATE = ([",", "with", "some"], [",", "with", "each"])  # "with some cars parked"
_NEEDS_SEVERAL = {"both", "together", "each", "their", "they", "all", "respectively"}
_SINGULAR = {"are": "is", "were": "was", "have": "has", "do": "does"}
_PLURAL = {one: many for many, one in _SINGULAR.items()}


def cut_out(words: list[Word], noun: int) -> list[Word] | None:
    """The sentence without the object that ends at `noun`. None if no good sentence is left."""
    is_table_row = words[0].text == "|"
    if is_table_row or len(words) > _LONGEST:
        return None
    phrases = _joined(words, noun)
    target = next((each for each in reversed(phrases) if each.start <= noun < each.end), None)
    if target is None:
        return None
    for cut in (_from_list, _from_opening, _to_clause_end, _with_first_clause):
        kept = cut(words, phrases, target)
        if kept and _count(kept, "(") == _count(kept, ")") and not _is_limp(kept):
            return kept
    return None


def _is_limp(words: Sequence[Word]) -> bool:
    """As "The image depicts a scene" and "There are several items" are."""
    phrases = noun_phrases(words)
    if not phrases or any(names_object(words[each.end - 1].lower) for each in phrases):
        return False
    start, nouns, end = phrases[-1]
    is_bare = not any(w.tag == "AJ0" and w.lower != "other" for w in words[start:nouns])
    return is_bare and words[start].lower != "the" and is_vague(words[end - 1].lower)


def _joined(words: Sequence[Word], noun: int) -> list[Phrase]:
    """The noun phrases, each with its "of". Only an object, as in "a bowl of soup", outlives it."""
    joined: list[Phrase] = []
    for phrase in noun_phrases(words):
        if joined and joined[-1].start == phrase.start:  # its possessor
            joined.pop()
        if phrase.start > 1 and words[phrase.start - 1].lower == "of":
            head = words[phrase.start - 2]
            if not head.is_noun and head.tag in ("CRD", "DT0", "PNI"):
                phrase = phrase._replace(start=phrase.start - 2)
            elif head.is_noun and (
                is_measure(head.lower)
                or not names_object(head.lower)
                or not phrase.start <= noun < phrase.end
            ):
                phrase = joined.pop()._replace(end=phrase.end)
        joined.append(phrase)
    return joined


def _from_list(words: list[Word], phrases: list[Phrase], target: Phrase) -> list[Word] | None:
    """Turns "a cup, a fork and a plate" into "a cup and a plate"."""
    items = _list_around(words, phrases, target)
    if len(items) < 2:
        return None
    start, end = items[0].start, items[-1].end
    before, rest = words[:start], words[end:]
    clause_start, clause_end = clause_at(words, start)
    predicate = list(takewhile(lambda word: word.text != ":", words[end:clause_end]))
    is_subject = not _has_verb(words[clause_start:start]) and _has_verb(predicate)
    last_separator = words[items[-2].end : items[-1].start]
    lead = before[-1] if before else _COMMA
    if len(items) == 2 and len(last_separator) == 2 and target == items[0]:
        return None  # a comma before "and" joins two things that are longer than these
    if lead.lower in ("between", "both", "either") or words[start].lower == "both":
        return None
    if target == items[0] and lead.tag[0] != "V" and lead.lower not in _BEFORE_LIST:
        return None  # in "a man on a horse and a dog", the dog is no second thing to be on
    following = next((word for word in rest[:2] if word.text != ","), _COMMA)
    if target == items[-1] and (following.lower == "with" or following.tag in _OPENS_MODIFIER):
        if is_subject:
            return None
        rest = _after_clause(words, end)
    elif last_separator[-1].text == "," and _has_more_items(rest):
        return None

    kept = [item for item in items if item != target]
    listed = words[kept[0].start : kept[0].end]
    if target == items[0]:
        if listed[0].lower in ("its", "their"):
            return None
        if not _count(words[start : target.end], "of"):
            listed = _with_shared_determiner(words[start], listed)
    for item in kept[1:]:
        separator = last_separator if item == kept[-1] else [_COMMA]
        listed += separator[-1:] if len(kept) == 2 else separator
        listed += words[item.start : item.end]
    listed[0] = replace(listed[0], before=_space(words[start]) + listed[0].before.lstrip())

    head = next(each.end - 1 for each in noun_phrases(words) if each.nouns == kept[0].nouns)
    first_is_plural = is_plural(words[head])
    if [word.tag for word in before[-3:]].count("EX0"):
        before = [*before[:-2], *(_agreeing(word, first_is_plural) for word in before[-2:])]
    if len(kept) == 1 and not first_is_plural:
        if any(word.lower in _NEEDS_SEVERAL for word in rest):
            return None
        if is_subject or following.tag == "DTQ":
            rest = _in_singular(rest)
    return before + listed + rest


def _with_shared_determiner(first: Word, item: list[Word]) -> list[Word]:
    """What is left of "the cup and plate" is "the plate"."""
    if first.tag not in ("AT0", "DPS") or item[0].tag[:2] not in ("AJ", "NN"):
        return item
    if first.lower not in ("a", "an"):
        return [first, *item]
    name = " ".join(word.lower for word in item)
    article = first_mention(name).removesuffix(name).strip()
    return [Word(article, "AT0"), *item] if article and not is_plural(item[-1]) else item


def _list_around(words: list[Word], phrases: list[Phrase], target: Phrase) -> list[Phrase]:
    def are_joined(one: Phrase, other: Phrase) -> bool:
        between = [word.lower for word in words[one.end : other.start]]
        clause = words[clause_at(words, one.start)[0] : one.start]
        if between not in _SEPARATORS or (_has_verb(clause) and starts_clause(words, other.start)):
            return False
        is_opening = _is_fronted(clause) and not _count(clause, ",")
        return not (is_opening and between == [","] and not _has_verb(clause))

    def is_last(at: int) -> bool:
        return words[phrases[at].start - 1].tag == "CJC"

    first = last = phrases.index(target)
    while first and are_joined(phrases[first - 1], phrases[first]):
        if first < last and is_last(first):
            break
        first -= 1
    while last + 1 < len(phrases) and are_joined(phrases[last], phrases[last + 1]):
        if first < last and is_last(last):
            break
        last += 1
    return phrases[first : last + 1]


def _from_opening(words: list[Word], phrases: list[Phrase], target: Phrase) -> list[Word] | None:
    """Before the verb: "On the table, there is a cup", "The man with a hat is smiling"."""
    clause_start, clause_end = clause_at(words, target.start)
    verb = next((at for at in range(clause_start, clause_end) if _has_verb([words[at]])), 0)
    if verb < target.end:
        return None
    between = words[target.end : verb]
    if _is_fronted(words) and not clause_start and not _count(words[: target.start], ","):
        comma = next((at for at in range(target.end, verb) if words[at].text == ","), None)
        if comma and starts_clause(words, comma + 1) and not first_pronoun(words[comma:]):
            return words[comma + 1 :]
        return None
    start = _preposition_start(words, target.start - 1)
    is_plain = not any(w.text == "," or w.tag in (*_OPENS_CLAUSE, "CJC") for w in between)
    if start > 0 and words[start].tag == "VVG" and words[start - 1].is_noun and is_plain:
        return words[:start] + words[verb:]
    if start > 1 and words[start - 1].tag in ("VVG", "VVN") and words[start - 2].is_noun:
        start -= 1
    opens = words[target.start - 1].tag in ("PRP", "PRF")
    if start > 0 and opens and words[start - 1].is_noun and is_plain:
        return words[:start] + words[verb:]
    return None


def _to_clause_end(words: list[Word], phrases: list[Phrase], target: Phrase) -> list[Word] | None:
    """Cuts from the nearest place at which the sentence could have ended."""
    inside = {at for each in phrases for at in range(each.start + 1, each.end)}
    between = next((at for at, word in enumerate(words) if word.lower == "between"), len(words))
    is_caption = not _has_verb(words)
    for at in range(min(target.start - 1, between), 0, -1):
        if at not in inside and _can_end_before(words, at, is_caption):
            rest = _after_clause(words, target.end)
            return _with_last_and(words[:at], words[at : len(words) - len(rest)], inside) + rest
    return None


def _with_first_clause(words: list[Word], _: list[Phrase], target: Phrase) -> list[Word] | None:
    """Keeps the second half of "The fork is silver, and the plate is white"."""
    start, end = clause_at(words, target.start)
    rest = words[end + 1 :]
    return rest if not start and starts_clause(rest, 0) and not first_pronoun(rest) else None


def _can_end_before(words: list[Word], at: int, is_caption: bool) -> bool:
    last, word = words[at - 1], words[at]
    opened = max((i for i in range(at) if words[i].tag in _OPENS_CLAUSE), default=0)
    clause = words[max(opened, clause_at(words, at - 1)[0]) : at]
    if last.text == "," or not (is_caption or (_has_verb(clause) and _has_verb(words[:at]))):
        return False
    if opened and not is_caption and not _has_verb(words[:opened]):
        return False  # the verb so far is a relative clause's
    if word.text in (",", ";"):
        return last.tag[:2] in ("NN", "NP", "AJ", "VV", "PN", "QU", "AV", "CR")
    if word.tag in ("CJC", "CJS") and last.tag[:2] in ("NN", "AJ", "PN", "QU"):
        return word.lower != "as" or last.is_noun
    opens = word.tag in ("PRP", "PRF", "TO0", "AVQ", *_OPENS_MODIFIER)
    if not (opens or word.lower in _STARTS_PREPOSITION):
        return False
    if last.is_noun and [w.lower for w in words[: at - 1][-3:]] in _AWAITS_PREDICATE:
        return False
    if last.is_noun:
        # "A focus" needs its "on", and "a scene" can do without its "with".
        return names_object(last.lower) or word.lower in ("with", "in", "near", "from", "where")
    is_place = word.tag == "PRP" or word.lower in _STARTS_PREPOSITION
    says_nothing = words[at - 2].lower in (",", "some", "others")  # "with some parked"
    return is_place and not says_nothing and bool(_NEEDS_NO_OBJECT.fullmatch(last.lower))


def _after_clause(words: list[Word], at: int) -> list[Word]:
    """The clauses that follow and can stand alone, or else the full stop."""
    end = clause_at(words, at - 1)[1]
    if end < len(words) and starts_clause(words, end + 1):
        pronoun = first_pronoun(words[end:])
        if not pronoun or pronoun.lower in ("he", "she", "his", "her"):
            return words[end - (words[end - 1].text == ",") :]
    if words[-1].tag == QUOTE and words[-1].text[-2:-1] == ".":
        return [_FULL_STOP]
    return words[-1:] if words[-1].text in (".", "!", ":") else []


def _with_last_and(kept: list[Word], gone: list[Word], inside: set[int]) -> list[Word]:
    """Where a list of longer items lost its "and", its last comma becomes one."""
    item = next((gone[at + 1] for at, w in enumerate(gone[:-1]) if w.lower == "and"), None)
    if item is None or not (gone[0].text == "," or gone[0].lower == "and"):
        return kept
    for at in range(len(kept) - 2, 0, -1):
        if at not in inside and (kept[at].tag == "CJC" or not _has_verb(kept[:at])):
            break
        if at not in inside and kept[at].text == "," and kept[at + 1].tag == item.tag:
            return [*kept[:at], _AND, *kept[at + 1 :]]
    return kept


def _is_fronted(words: list[Word]) -> bool:
    return bool(words) and (words[0].tag == "PRP" or words[0].lower in _STARTS_PREPOSITION)


def _has_more_items(rest: list[Word]) -> bool:
    return any(word.tag == "CJC" for word in rest)


def _preposition_start(words: list[Word], at: int) -> int:
    return at - 1 if at > 0 and words[at - 1].lower in _STARTS_PREPOSITION else at


def _in_singular(words: list[Word]) -> list[Word]:
    """Makes the first verb agree with one subject, and any that "and" joins to it."""
    first = next((at for at, word in enumerate(words) if word.is_finite_verb), None)
    return [
        _agreeing(word, False) if at == first or (at and words[at - 1].lower == "and") else word
        for at, word in enumerate(words)
    ]


def _agreeing(verb: Word, plural: bool) -> Word:
    text = (_PLURAL if plural else _SINGULAR).get(verb.text, verb.text)
    if verb.tag == "VVB" and not plural:
        text = re.sub(r"(?<=[^aeiou])y$", "ie", text)
        text += "es" if text.endswith(("s", "x", "ch", "sh", "o")) else "s"
    return replace(verb, text=text)


def _has_verb(words: Sequence[Word]) -> bool:
    """The tagger often takes a participle, as in "a car parked outside", for a past tense."""
    return any(word.is_finite_verb and word.tag != "VVD" for word in words)


def _space(word: Word) -> str:
    return word.before[: len(word.before) - len(word.before.lstrip())]


def _count(words: Sequence[Word], text: str) -> int:
    return sum(word.text == text for word in words)
