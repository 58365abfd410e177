"""The wording of Volcano's stages."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from volcano_ray.core.errors import InputError

_PLACEHOLDERS = {
    "critique": {"question", "best"},
    "revise": {"question", "best", "feedback"},
    "decide": {"question", "one", "other"},
}


@dataclass(frozen=True, kw_only=True)
class StagePrompts:
    """The templates of the loop's three stages.

    The defaults are the exact inputs that the released Volcano checkpoints expect.
    """

    critique: str = (
        "Generate the feedback given initial answer referring to question and image.\n"
        "Question: {question}\nInitial answer: {best}"
    )
    revise: str = (
        "Adjust the initial response considering the feedback and image.\n"
        "Question: {question}\nInitial answer: {best}\nFeedback: {feedback}"
    )
    decide: str = (
        "{question}\nA. {one}\nB. {other}\n"
        "Answer with the option's letter from the given choices directly."
    )

    def __post_init__(self) -> None:
        for stage, allowed in _PLACEHOLDERS.items():
            try:
                parts = list(Formatter().parse(getattr(self, stage)))
            except (TypeError, ValueError) as error:
                raise InputError(f"the {stage} prompt is not a valid template: {error}") from error
            if unknown := {name for _, name, _, _ in parts if name is not None} - allowed:
                raise InputError(
                    f"the {stage} prompt holds {{{min(unknown)}}}, but only has "
                    f"{', '.join(sorted(allowed))}. Write a literal brace twice."
                )

    @classmethod
    def read(cls, path: Path) -> StagePrompts:
        """Reads a JSON object that replaces some or all of the stages."""
        try:
            stages = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the prompts in {path}: {error}") from error
        if not isinstance(stages, dict) or not stages.keys() <= _PLACEHOLDERS.keys():
            raise InputError(f"{path} must be a JSON object with keys from {list(_PLACEHOLDERS)}")
        return cls(**stages)
