"""Reads what a model's reply chose: an option's letter, or yes or no.

A wrong reading is worse than none, so a reply that could be taken two ways gives None.
"""

from volcano_ray.choices.letters import read_letter, read_option
from volcano_ray.choices.text import mentioned, words
from volcano_ray.choices.yes_no import read_yes_no

__all__ = ["mentioned", "read_letter", "read_option", "read_yes_no", "words"]
