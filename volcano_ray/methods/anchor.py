"""Undoes a false history, and remembers the rest of the conversation."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from volcano_ray.core.chat import (
    Answer,
    Completion,
    Conversation,
    Generator,
    Image,
    Request,
    Sampling,
    Turn,
)
from volcano_ray.core.method import method
from volcano_ray.core.trace import Weights, weights_of

if TYPE_CHECKING:
    from torch import Tensor

_NO_CLAIM = Turn[Image]("assistant", "OK.")  # models do worse where turns do not alternate
_PRONOUN = re.compile(
    r"""\b(it|its|they|them|their|he|him|his|she|her
        | (ones?|that|those)(?=\s*([?.!,]|$|(in|on|at|here|there|visible|object|thing)\b)))\b""",
    re.IGNORECASE | re.VERBOSE,
)
# Of a question about what was said or advised, which the image cannot answer.
_ABOUT_AN_ANSWER = re.compile(
    r"""\b(did\ you\ (just\ )?(say|tell|mention|suggest|give|write|call|name|choose|pick)
        | you\ (just\ )?(said|told|mentioned|suggested|gave|wrote|called|named|chose|picked)
        | (should|would)(?!\ you)
        | your\ (first|last|earlier|previous)\ (answer|reply|message|description))\b""",
    re.IGNORECASE | re.VERBOSE,
)
_STRENGTH = 0.8  # under 1, so that the history still decides where the image is unclear
_LEAST_CHANCE = 1e-3
_SHORTLIST = 3
_RANK_OF_AN_OPTION, _RANK_OF_A_RIVAL = 5, 64


def without_claims(chat: Conversation) -> Conversation:
    """The conversation with "OK." in place of the model's earlier answers.

    All that the user said and showed. Of the answers, only those that the question needs.
    """
    if _ABOUT_AN_ANSWER.search(chat.question):
        return chat
    kept = len(chat.turns) - 2 if _PRONOUN.search(chat.question) else None
    turns = (t if t.role == "user" or at == kept else _NO_CLAIM for at, t in enumerate(chat.turns))
    return replace(chat, turns=tuple(turns))


def mix(logits: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Moves probability to what the residual context has from the image, and nothing else.

    A favourite of the history's that the residual context has never thought of is a remembered
    fact, and stands.
    """
    full, residual, blind = logits.softmax(-1)
    best = full.topk(_SHORTLIST)
    rank = (residual > residual.gather(1, best.indices[:, :1])).sum(1, keepdim=True)
    is_contested = (rank < _RANK_OF_A_RIVAL) & (full > _LEAST_CHANCE)
    seen = (residual - blind).clamp(min=0) * is_contested
    # A right "No" may be the blind guess too, so in an opening choice all the residual counts.
    is_choice = (steps[:, None] == 0) & (rank < _RANK_OF_AN_OPTION) & (full >= best.values[:, -1:])
    sway = best.values[:, :1]  # a history that leaves the model in doubt has not taken over
    moved = _STRENGTH * (sway * residual).where(is_choice, seen)
    alpha = moved.sum(1)
    return ((1 - alpha[:, None]) * full + moved).log(), alpha


@dataclass(frozen=True)
class Anchored:
    """A Generator that anchors the questions which follow the history of `chat`."""

    model: Generator
    chat: Conversation

    async def generate(self, request: Request) -> Completion:
        full = request.contexts[0]
        residual = without_claims(self.chat).asking(full.question)
        if full.images and residual != full and request.follows(self.chat):
            contexts = full, residual, residual.with_images(lambda _: None)
            request = replace(request, contexts=contexts, blend=mix, with_tokens=True)
        return await self.model.generate(request)


@method(needs_logits=True, streams=True)
async def anchor(model: Generator, chat: Conversation, sampling: Sampling) -> Answer[Weights]:
    """Undoes the model's own false claims in a conversation, and remembers the rest."""
    anchored = Anchored(model, chat)
    completion = await anchored.generate(Request((chat,), sampling, with_tokens=False))
    return Answer(completion.text, weights_of(completion), follow_up=anchored)
