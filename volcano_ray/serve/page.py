"""The chat page, with its examples on the built-in photos."""

from typing import Any

from volcano_ray.core import pages
from volcano_ray.core.chat import Image
from volcano_ray.core.errors import InputError
from volcano_ray.core.images import decode
from volcano_ray.core.phrases import SHORT_ANSWER, is_there
from volcano_ray.data import built_in
from volcano_ray.eval import demo

_SCRIPTS = ["requests", "photo", "settings", "answers", "chat"]
_EXAMPLES: list[dict[str, Any]] = [
    {
        "title": "Catch a false claim",
        "about": "This caption names an object too many. The model checks each one.",
        "photo": "coffee",
        "text": "A cup of coffee sits on a saucer, with a spoon and a laptop.",
    },
    {
        "title": "Undo a snowball",
        "about": "Its first answer is made false. Does it then believe that, or the photo?",
        "photo": "cat",
        "history": [turn["content"] for turn in built_in.false_history("dog", is_there=False)],
        "question": f"{is_there('dog')}\n{SHORT_ANSWER}",
        "modes": ["direct", "anchor"],
    },
    {
        "title": "Let it check itself",
        "about": "It describes a photo, and drops what it cannot confirm: true things too.",
        "photo": demo.PHOTO,
        "question": demo.QUESTION,
        "modes": ["direct", "verify"],
        "tokens": demo.MAX_NEW_TOKENS,
    },
]


def chat_page() -> str:
    """It is served with no key, so it says nothing of the model or its settings."""
    try:
        photos = [
            pages.data_url(decode(Image(built_in.photo(e["photo"]))), 768, 90) for e in _EXAMPLES
        ]
    except InputError:  # they come with the demo extra
        photos = []
    examples = _EXAMPLES[: len(photos)]
    return pages.render(
        "volcano_ray.serve", _SCRIPTS, "volcano-ray", examples, photos, connects=True
    )
