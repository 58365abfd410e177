"""POPE (Li et al., EMNLP 2023): yes/no questions about whether an object is in a photo."""

from volcano_ray.tasks.pope.answer_files import read_answers
from volcano_ray.tasks.pope.question_files import INSTRUCTION, read_questions
from volcano_ray.tasks.pope.scoring import read_yes_no, score

MAX_NEW_TOKENS = 128  # the cap in the Volcano authors' POPE script

__all__ = [
    "INSTRUCTION",
    "MAX_NEW_TOKENS",
    "read_answers",
    "read_questions",
    "read_yes_no",
    "score",
]
