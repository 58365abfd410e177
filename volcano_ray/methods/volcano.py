"""Volcano's critique, revise and decide loop (Lee et al., NAACL 2024), Algorithm 1."""

from typing import Any

from volcano_ray.core.chat import Answer, Conversation, Generator
from volcano_ray.core.settings import MethodSettings
from volcano_ray.methods.anchor import Anchored, anchor, without_claims
from volcano_ray.methods.decide import decide
from volcano_ray.methods.direct import direct, request
from volcano_ray.methods.rvd import rvd


async def volcano(model: Generator, chat: Conversation, settings: MethodSettings) -> Answer:
    initial = await direct(model, chat, settings)
    return await self_revise(model, chat, settings, initial)


async def volcano_with_rvd(
    model: Generator, chat: Conversation, settings: MethodSettings
) -> Answer:
    """RVD weighs the history; the loop then sees the user's side of it."""
    initial = await rvd(model, chat, settings)
    return await self_revise(model, without_claims(chat), settings, initial)


async def volcano_with_anchor(
    model: Generator, chat: Conversation, settings: MethodSettings
) -> Answer:
    """Every stage is anchored, so none forgets the history and none simply believes it."""
    initial = await anchor(model, chat, settings)
    return await self_revise(Anchored(model, chat), chat, settings, initial)


async def self_revise(
    model: Generator, chat: Conversation, settings: MethodSettings, initial: Answer
) -> Answer:
    async def run(stage: str, prompt: str, **texts: str) -> str:
        asked = chat.asking(prompt.format(question=chat.question, **texts))
        return (await model.generate(request(settings, asked, stage=stage))).text

    best, stop = initial.text, "max_rounds"
    rounds: list[dict[str, Any]] = []
    for number in range(1, settings.rounds + 1):
        feedback = await run("critique", settings.prompts.critique, best=best)
        revision = await run("revise", settings.prompts.revise, best=best, feedback=feedback)
        decision, votes = await decide(model, chat, settings, best, revision, number)
        rounds.append(
            {"feedback": feedback, "revision": revision, "decision": decision, "votes": votes}
        )
        if decision != "accepted":
            stop = decision
            break
        best = revision
    return Answer(best, {"initial": initial.text, **initial.trace, "rounds": rounds, "stop": stop})
