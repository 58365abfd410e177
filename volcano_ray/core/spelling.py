"""Which part of an answer each of its tokens gave."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from volcano_ray.core.chat import Token


def spelling(text: str, tokens: Sequence[Token], *, is_whole: bool = True) -> Iterator[Token]:
    """The tokens with their texts trimmed, so that joined they are `text`.

    An answer lacks its tokens' outer spaces and what follows a stop. A character of several tokens
    goes to the last. Unless the text `is_whole`, a token that may reach past it is held back.
    """
    heard = "".join(token.text for token in tokens)
    end = len(heard.lstrip()) - len(heard)
    for number, token in enumerate(tokens, 1):
        start, end = end, end + len(token.text)
        if start >= len(text) or (end > len(text) and not is_whole):
            return
        is_last = is_whole and number == len(tokens)  # which may have been cut in mid-character
        yield replace(token, text=text[max(start, 0) : None if is_last else max(end, 0)])
