"""Reads what a model's reply chose: an option's letter, yes or no, a number or a short answer.

A wrong reading is worse than none, so a reply that could be taken two ways gives None.
"""

from volcano_ray.core.extraction.letters import read_letter, read_option
from volcano_ray.core.extraction.numbers import as_number, read_number
from volcano_ray.core.extraction.short_answers import read_phrases
from volcano_ray.core.extraction.text import mentioned, words
from volcano_ray.core.extraction.yes_no import read_yes_no

__all__ = [
    "as_number",
    "mentioned",
    "read_letter",
    "read_number",
    "read_option",
    "read_phrases",
    "read_yes_no",
    "words",
]
