"""What a sentence with no "yes" or "no" in it says of the question."""

import re
from collections.abc import Iterator
from itertools import dropwhile, permutations

from volcano_ray.core.extraction.text import (
    CONTRAST,
    NEGATION,
    PICTURE,
    any_of,
    is_asserted,
    sentences,
    spoken,
    words,
)
from volcano_ray.core.phrases import plural

_PLACE = rf"(?:in|on|from|of) (?:the|this|that|your) (?:given |provided )?(?:{PICTURE}|imange)"
_ASKS_PRESENCE = re.compile(
    rf"(?:(?:is|are) there|there (?:is|are)|you see|{PICTURE} (?:contain|show|have|include)) "
    rf"(?:an?|any|some) ([\w -]+?)(?: visible| present)?(?: {_PLACE}| here)?\W*(?:$|, and)"
)
_PEOPLE = "m[ae]n|wom[ae]n|child|children|boys?|girls?|persons|someone|anyone"
_ABSENCE = any_of(
    NEGATION.pattern,
    "rather than|instead of|as opposed to|nobody",
    "lacks?|lacking|absence|(?:devoid|free) of|unable|fail|doubt|unlikely",
)
# What may stand between a negation and the thing that it denies.
_LINK = any_of(
    "of (?:them|the (?:animals|objects|items))",
    "an?|any|single|to|be|is|are|there|that|of|as|such|really|actually|clearly|even|other|\\w+ly",
    "(?:see|seem|appear|show|contain|include|feature|depict|spot|find|detect|notice|observe)s?",
    "one|has|have|seeing",
    "think|believe|identify|make out|able|visible|actual|real|clear|obvious|discernible",
    "signs?|evidence|traces?|indications?|presence|(?:any)?thing|resembl\\w+|looks? like|i|can",
    f"{_PLACE}|the {PICTURE}",
)
_GONE = re.compile(
    r" (?:\w+ ){0,5}?(?:(?:not|nowhere)(?: \w+){0,3}? (?:visible|present|seen|shown|found|there|"
    rf"depicted|pictured|{_PLACE})|not appear\W*$|absent|missing(?! an?| its))\b"
)
_OF_A_PART = any_of("and|with|that|which|its|fully|entirely|completely|clearly|very")
_GENERAL = any_of(
    "would|should|typically|usually|often|generally|commonly|such as|example|like|resembl\\w+",
    "about|regarding|word|shaped?|used (?:for|to)|suggest\\w*|expect\\w*|wish|imagine|sorry",
    "toy|stuffed|statue|drawing|hot|teddy|for|says|reads|labell?ed|titled|named",
)
_SEEN_BEFORE = any_of(
    "there (?:\\w+ )?(?:is|are|to be)|see|make out|spot|notice|found|is (?:an?|of|there)|\\w+ing",
    "(?:show|contain|feature|depict|include|capture)s?|has|\\w{3,}s (?:an?|two|three|several)",
)
_VERB = "(?:appear|sit|stand|lie|rest|hold|sleep|walk|run|hang|lean|flie|ride|play)s"
_WHERE = (
    "in|on|at|by|near|next|under|behind|beside|against|above|inside|outside|between|along|across"
    "|over|past|through|down|up|from|among"
)
_SEEN_AFTER = re.compile(
    rf"(?: (?!has|have)\w+){{0,4}}? (?:visible|present|can be seen|{_VERB}|{_PLACE}"
    r"|(?:is|are) (?:not |\w+ly )?(?:\w+ing|(?!used|called|considered|domesticated)\w+ed"
    rf"|{_WHERE}|asleep|shown|seen))\b| \w+ing\b"
)
# After the thing, any other word may make another thing of it: "a dog bowl".
_AFTER_THING = re.compile(
    rf"$|[^\w\s'-]| (?:{_WHERE}|{_VERB}|is|are|can|has|and|n?or|with|without|to|as|of|that|which"
    r"|who|\w*here|visible|present|appear|asleep|\w+(?:ing|ly)|\w{3,}ed)\b"
)
_PRONOUN = re.compile(
    r"^\W*(?:there (?:is|are)|i (?:do |can )?(?:not )?see|.* (?:contains|shows|has))"
    rf"(?: not)? (?:one|any|none)(?:\W*$| (?:here|visible|{_PLACE}))"
)
_PAIRS = (
    "open/closed,same/different,larger/smaller,bigger/smaller,longer/shorter,taller/shorter,"
    "higher/lower,above/below,left of/right of,</>,</=,>/=,empty/full,wet/dry,clean/dirty,"
    "indoor/outdoor,sitting/standing,into/out of,inside/outside,forward/backward,"
    "increase/decrease,increasing/decreasing,rising/falling,clockwise/counterclockwise"
)
_OPPOSITES = [each for pair in _PAIRS.split(",") for each in permutations(pair.split("/"))]
_OPPOSED = re.compile(rf"(?<!\S)(?:{'|'.join(dict.fromkeys(one for one, _ in _OPPOSITES))})(?!\S)")
_ORDER = re.compile(r"(.+?) ((?:more )?\w+ than|[<>]|above|below|(?:left|right) of) (.+)")
_SYNONYMS = {
    "<": "(?:less|fewer) than",
    ">": "greater than",
    "=": "equal to|equals",
    "have": "has",
    "one": "anyone|someone",
    "": f"{_PLACE}|in fact",
}
_EMPTY = set(
    "a an the is are was were do does did be to it that this indeed not seem seems appear appears "
    "clearly definitely actually there any no they he she look looks".split()
)


def claims_in(sentence: str, question: str) -> Iterator[str]:
    """Yes or no, for each clause that asserts one."""
    asked = _asked(question)
    if NEGATION.search(asked) or re.match(r"\W*if\b", sentence):
        return
    sentence = re.sub(r"^\W*(?:yes|no),", "", sentence)
    presence = _ASKS_PRESENCE.search(asked)
    for clause in filter(is_asserted, re.split(CONTRAST, sentence)):
        if (presence or not asked) and _PRONOUN.match(clause):
            yield "no" if NEGATION.search(clause) else "yes"
        elif presence:
            yield from _of_thing(clause, presence[1])
        elif asked:
            yield from _of_statement(clause, asked)
        elif re.match(r"\W*there (?:is|are) not?\b", clause):
            yield "no"


def undercuts(sentence: str, verdict: str, question: str) -> bool:
    """Looser than a claim: enough to distrust a verdict, but not to give one."""
    if _ABSENCE.search(sentence) or not is_asserted(sentence):
        return False
    gist, said = _statement(_asked(question)), _gist(sentence)
    if verdict == "yes":  # "Yes, he backs into it", to "Does he come out of it?"
        ours, theirs = set(_OPPOSED.findall(gist)), set(_OPPOSED.findall(said))
        return any(a in ours - theirs and b in theirs - ours for a, b in _OPPOSITES)
    # After a no, a long question is affirmed with some of its words left out.
    stems, told = (re.sub(r"ed?\b", "", each).split() for each in (gist, said))
    told, rest = list(dropwhile(lambda word: [word] != stems[:1], told)), iter(stems)
    return len(told) > max(5, len(stems) / 2) and all(word in rest for word in told)


def _asked(question: str) -> str:
    """The question without the sentences of background and instruction around it."""
    said = sentences(spoken(question).casefold())
    asking = [each for each in said if each.endswith("?")] or said
    return asking[-1] if asking else ""


def _statement(asked: str) -> str:
    start = re.search(r"(?:^|, )(?:is|are|was|were|do|does|did|can|has|have) (.*)", asked)
    return _gist(start[1]) if start else ""


def _of_thing(clause: str, thing: str) -> Iterator[str]:
    forms = {thing, plural(thing), thing.removesuffix("s"), thing.replace("people", "person")}
    names = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
    names += f"|{_PEOPLE}" if "person" in forms else ""
    for found in re.finditer(rf"\b(?:{names})\b", clause):
        before, after = clause[: found.start()], clause[found.end() :]
        before = re.split(r"\b(?:only|just)\b|\b(?:so|and)(?= there| the| it| i )", before)[-1]
        before = re.sub(r".* (?:visible|present), (?=there )", "", before)
        if re.match(" (?:is|are|can) ", after):  # the thing begins a clause of its own
            before = re.sub(r".*, (?=(?:an?|the|two) $)", "", before)
        if not _AFTER_THING.match(after):
            continue
        if denials := list(_ABSENCE.finditer(before)):
            between = before[denials[-1].end() :]
            is_listed = re.fullmatch(r"(?:[\w ]+,)*[\w ]* or (?:an? |any )?", between) or (
                between.endswith(", ") and re.match(r"(?:, [\w ]+)*,? or ", after)
            )
            is_single = len(denials) == 1 or denials[-1][0] == "nor"
            if is_single and (is_listed or not words(_LINK.sub("", between))):
                yield "no"
        elif gone := _GONE.match(after):
            if not _OF_A_PART.search(gone[0]):
                yield "no"
        elif not _GENERAL.search(before):
            is_generic = re.match(
                r" (?:is an?|or|(?:is |are )?(?:usually|often|typically))\b", after
            )
            if not is_generic and (_SEEN_BEFORE.search(before) or _SEEN_AFTER.match(after)):
                yield "yes"


def _of_statement(clause: str, asked: str) -> Iterator[str]:
    """The clause must say the question again, in order: "A is above B" is not "B is above A"."""
    if not (gist := _statement(asked)):
        return
    opposites = _opposites(gist)
    same = [gist]
    if order := _ORDER.fullmatch(gist):  # "A is above B" is "B is below A", never "B is above A"
        mirror = " ".join(reversed(order.groups()))
        same += [each for each in _opposites(mirror) if "=" not in each]
        opposites.append(mirror)
    if _replaces(clause, gist):
        yield "no"
    for part in re.split(r", (?=(?:and|so|as|not)\b)", clause):
        denials = _ABSENCE.findall(part)
        # A denial beside the statement is about something else: "It is empty, with no food."
        head, *rest = _ABSENCE.split(part)
        tail = re.split(r",| (?:and|so|as|which) ", rest[-1], maxsplit=1)[1:] if rest else []
        is_denied = denials in (["not"], ["no"]) and _repeats(part, gist)
        if any(_repeats(each, form) for each in (head, *tail) for form in same):
            yield "yes"
        elif is_denied or (not denials and any(_repeats(part, each) for each in opposites)):
            yield "no"


def _opposites(gist: str) -> list[str]:
    """Empty where two words have one: "x >= 5" does not rule out "x = 5"."""
    found = _OPPOSED.findall(gist)
    return [_OPPOSED.sub(other, gist) for word, other in _OPPOSITES if found == [word]]


def _replaces(clause: str, gist: str) -> bool:
    """As "The fence is made of metal, not wood" does to "fence made of wood"."""
    found = re.match(
        r"(.+? (?:is|are) (?:\w+ (?:of|in|on) )?)(?:\w+ ){0,2}\w+,? "
        r"(?:(?<=, )not|rather than) ([^,]+)",
        clause,
    )
    return found is not None and _gist(found[1] + found[2]) == gist


def _repeats(clause: str, gist: str) -> bool:
    said, end = _gist(clause), rf"(?:$| (?:{_WHERE}|with|as|and|me|based|according)\b)"
    if re.match(r"\W*(?:it|s?he|they) ", clause):  # it stands for the question's first word
        return bool(
            re.match(rf"(?:{re.escape(gist)}|{re.escape(gist.split(' ', 1)[-1])}){end}", said)
        )
    return bool(re.search(rf"(?:^| ){re.escape(gist)}{end}", said))


def _gist(text: str) -> str:
    for short, pattern in _SYNONYMS.items():
        text = re.sub(rf"\b(?:{pattern})\b", short, text)
    tokens = re.findall(r"\w+|[<>=+%≠≤≥]|!(?==)|-(?=\d)", text)
    kept = (word for word in tokens if word not in _EMPTY)
    return " ".join(re.sub("(?<!s)s$", "", word) for word in kept)
