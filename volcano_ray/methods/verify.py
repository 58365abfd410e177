"""The model checks each object that a text claims, and the text is corrected. No training."""

from typing import Annotated, Any

from volcano_ray.core.chat import Answer, Conversation, Generator, Sampling
from volcano_ray.core.options import Option
from volcano_ray.core.trace import Checks
from volcano_ray.methods.claims import (
    CHECK_MIN_SUPPORT,
    VERIFY_MIN_SUPPORT,
    Checked,
    check_text,
    verify_text,
)

MinSupport = Annotated[float, Option("A claim with less support than this is removed.", 0, 1)]


async def verify(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    initial: Answer[Any],
    *,
    min_support: MinSupport = VERIFY_MIN_SUPPORT,
) -> Answer[Checks]:
    """Asks the model afresh about each object in its answer, and removes the unsupported ones."""
    return _answer(
        initial.text, await verify_text(model, chat, initial.text, min_support=min_support)
    )


async def check(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    *,
    min_support: MinSupport = CHECK_MIN_SUPPORT,
) -> Answer[Checks]:
    """The same for anyone's text, which stands where the question would."""
    text, unasked = chat.question, chat.asking("")
    return _answer(text, await check_text(model, unasked, text, min_support=min_support))


def _answer(initial: str, checked: Checked) -> Answer[Checks]:
    claims, unchecked, added = checked.claims, checked.unchecked, list(checked.added)
    return Answer(
        checked.text, Checks(initial=initial, claims=claims, unchecked=unchecked, added=added)
    )
