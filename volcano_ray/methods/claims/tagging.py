"""Splits English text into sentences, and gives each word its part of speech.

The tags are the British National Corpus's C5: NN1 and NN2 are singular and plural nouns, AJ0 is an
adjective, AT0 an article, PRP a preposition, VVZ a verb such as "holds", and so on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from volcano_ray.methods.claims.vocabulary import COLOURS, FOREIGN, PEOPLE, singulars

QUOTE = "QUOTE"  # the tag of a quotation, a link or code, each of which is one word

_VERBATIM = (
    r"\"[^\"]*\"|(?<!\w)\"\w[^\"]*$|“[^”]*”|`[^`]*`|(?<!\w)['\u2018]\w.{0,80}?['\u2019](?!\w)"
    r"|!?\[[^\[\]]*\]\([^()]*\)|https?://\S*[\w/]"
)
_WORD = re.compile(
    rf"(?P<verbatim>{_VERBATIM})|\d+(?:[.,:]\d+)+|\b(?:Mrs?|Ms|Dr|St|Mt|vs|e\.g|i\.e)\."
    r"|[^\W_]+(?=n['\u2019]t\b)|n['\u2019]t\b|['\u2019](?:s|re|m|ve|ll|d)\b"
    r"|[^\W_]+(?:-[^\W_]+)*|[^\s*_]"
)
_LINE = re.compile(
    r"^[ \t]*```(?s:.*?)(?:```|\Z)"
    r"|^[ \t]*(?P<marker>(?:(?:[-*+•>]|#+|\d+[.)])[ \t]+)*)(?P<body>\S.*)",
    re.MULTILINE,
)
_ENDS_SENTENCE = re.compile(r"[.!?]$|[.!?][\"'”\u2019]$")
_LONGEST_WORD = 24  # the tagger's time grows with the square of a word's length
_LONGEST_SENTENCE = 300  # words; it bounds the work on a text with no full stops
_LEAST_KNOWN = 0.6  # of an English text's words


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    tag: str
    start: int = -1  # in the whole text; -1 for a word that was added
    before: str = " "  # the space and the Markdown emphasis that lead up to it
    after: str = ""  # the emphasis that closes on it

    @property
    def lower(self) -> str:
        return self.text.lower().replace("\u2019", "'")

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_noun(self) -> bool:
        return self.tag.startswith("NN")

    @property
    def is_finite_verb(self) -> bool:
        return self.tag[0] == "V" and (self.tag[2] in "BDZ" or self.tag == "VM0")


@dataclass(frozen=True)
class Sentence:
    start: int
    end: int
    words: tuple[Word, ...]
    line: int  # the offset at which its line starts
    indent: int  # of that line
    marker: str  # of the list item, heading or block quote that it begins, if any


def read_sentences(text: str) -> list[Sentence]:
    """Every line ends a sentence. Fenced code has none."""
    sentences: list[Sentence] = []
    for line in _LINE.finditer(text):
        if not line["body"]:
            continue
        at, marker = line.start("body"), line["marker"]
        indent = line.start("marker") - line.start()
        for matches in _split(text, at, line.end()):
            words = []
            # A lone caption often has no full stop. After other sentences, the token limit took it.
            is_cut_off = bool(sentences) and matches[-1].end() == len(text.rstrip())
            for match, tag in zip(matches, _tags(matches, is_cut_off), strict=True):
                gap = text[match.end() : match.end() + 4]
                after = gap[: len(gap) - len(gap.lstrip("*_"))]
                words.append(Word(match[0], tag, match.start(), text[at : match.start()], after))
                at = match.end() + len(after)
            start = words[0].start - len(words[0].before.lstrip())
            sentences.append(Sentence(start, at, tuple(words), line.start(), indent, marker))
            marker = ""
    return sentences


def is_english(words: Sequence[Word]) -> bool:
    """Judged by the share of common English words. Names and quotations do not count."""
    spelt = [word for word in words if word.tag != QUOTE and word.text[0].isalpha()]
    plain = [word.lower for word in spelt if not word.text[0].isupper()]
    parts = [part for word in plain or [w.lower for w in spelt] for part in word.split("-")]
    known = sum(not _known_words().isdisjoint(singulars(part)) for part in parts)
    foreign = sum(word.lower in FOREIGN for word in spelt)
    return known - 2 * foreign >= _LEAST_KNOWN * len(parts)


def _split(text: str, start: int, end: int) -> Iterator[list[re.Match[str]]]:
    matches: list[re.Match[str]] = []
    for match in _WORD.finditer(text, start, end):
        if len(matches) == _LONGEST_SENTENCE or (matches and _ends_sentence(matches[-1], match)):
            yield matches
            matches = []
        matches.append(match)
    if matches:
        yield matches


def _ends_sentence(last: re.Match[str], following: re.Match[str]) -> bool:
    if not any(map(str.isspace, last.string[last.end() : following.start()])):
        return False
    if last["verbatim"]:
        return bool(_ENDS_SENTENCE.search(last[0])) and following[0][0].isupper()
    return last[0] in ".!?"


def _tags(matches: list[re.Match[str]], is_cut_off: bool) -> list[str]:
    # In lower case, or "Fork" in a title would be a name.
    words = [
        "something" if m["verbatim"] else m[0][:_LONGEST_WORD].lower().replace("\u2019", "'")
        for m in matches
    ]
    tags = _tagger().tag_sent(words, taglevel=0, casesensitive=False)
    tags = [QUOTE if m["verbatim"] else tag for m, tag in zip(matches, tags, strict=True)]
    mended = _mended([match[0] for match in matches], tags)
    last = len(tags) - 1 - (words[-1] == ",")
    if is_cut_off and tags[last] == "AJ0":  # "with a large"
        mended[last] = "AJ0"
    return mended


def _mended(words: list[str], tags: list[str]) -> list[str]:
    """Corrects the mistakes that a tagger trained on prose makes in captions."""
    tags = [*tags, "PUN", "PUN"]
    for at, word in enumerate(words):
        tag, following = tags[at], tags[at + 1]
        goes_on = following[:2] in ("NN", "NP", "AJ", "AV", "CR", "PN", "QU") or (
            following in ("PUN", "CJC", "VVG", "VVN", "VVD")
            and tags[at + 2][:2] in ("AJ", "NN", "AV")
        )
        if not word[0].isalnum() and tag[0] in "NA":
            tags[at] = "PUN"
        elif at and words[at - 1].lower() in ("a", "an") and tag[:2] in ("AJ", "VV"):
            tags[at] = "AJ0" if goes_on else "NN1"
        elif at and words[at - 1].lower() == "the" and tag[:2] == "VV" and following == "PUN":
            tags[at] = tag if tags[at + 2] == "AJ0" else "NN1"
        elif word.lower() in COLOURS and (goes_on or not at or tags[at - 1] != "AT0"):
            tags[at] = "AJ0"
        elif tag in ("NP0", "UNC") and word.islower():
            tags[at] = "NN2" if re.search("[^su]s$", word) else "NN1"
        elif at and word.endswith("ing") and words[at - 1].lower() in PEOPLE:
            tags[at] = "VVG"
        elif tag == "NN2" and word.endswith("er"):
            tags[at] = "NN1"
        elif tag == "NN2" and following[:2] != "NN" and _follows_one_thing(words[:at], tags):
            tags[at] = "VVZ"  # "a dog barks"
    return tags[:-2]


def _follows_one_thing(words: list[str], tags: list[str]) -> bool:
    at = len(words) - 1
    while at > 0 and tags[at] in ("NN1", "AJ0"):
        at -= 1
    return at >= 0 and tags[len(words) - 1] == "NN1" and words[at].lower() in ("a", "an")


@cache
def _known_words() -> frozenset[str]:
    """The tagger's common words and its nouns. It has no public way to ask."""
    tagger = _tagger()
    return frozenset((*tagger.cache, *tagger.LP_m_t[tagger.tag2int["NN"]]))


@cache
def _tagger() -> Any:
    from HanTa.HanoverTagger import HanoverTagger

    # Given a bare name, it would unpickle a file of that name in the working folder.
    return HanoverTagger(str(files("HanTa") / "morphmodel_en.pgz"))
