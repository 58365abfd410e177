"""Volcano's critique, revise and decide loop (Lee et al., NAACL 2024), Algorithm 1."""

from typing import Annotated, Any

from volcano_ray.core.chat import Answer, Conversation, Generator, Request, Sampling
from volcano_ray.core.method import method
from volcano_ray.core.options import Option
from volcano_ray.core.trace import Loop
from volcano_ray.methods.volcano.decide import DecideRule, choose
from volcano_ray.methods.volcano.prompts import StagePrompts


@method(version=2)
async def volcano(
    model: Generator,
    chat: Conversation,
    sampling: Sampling,
    initial: Answer[Any],
    *,
    max_rounds: Annotated[
        int | None,
        Option("0 gives the initial answer. Default: 3, or 1 with no decision.", 0, high_online=8),
    ] = None,
    decide: Annotated[
        DecideRule,
        Option(
            "When a revision wins. A model trained for the loop gets random-order.",
            if_trained="random-order",
        ),
    ] = "scored",
    prompts: Annotated[StagePrompts, "A JSON file of other stage prompts."] = StagePrompts(),  # noqa: B008
) -> Answer[Loop]:
    """Critiques the answer, revises it, and decides between the two, up to three times."""

    async def run(stage: str, prompt: str, **texts: str) -> str:
        asked = chat.asking(prompt.format(question=chat.question, **texts))
        request = Request((asked,), sampling, stage=stage, with_tokens=False)
        return (await model.generate(request)).text

    if max_rounds is None:
        max_rounds = 1 if decide == "none" else 3
    best, trace = initial.text, Loop(initial=initial.text, rounds=[], stop="max_rounds")
    for number in range(1, max_rounds + 1):
        feedback = await run("critique", prompts.critique, best=best)
        revision = await run("revise", prompts.revise, best=best, feedback=feedback)
        decision, votes = await choose(
            model, chat, sampling, best, revision, decide, prompts, number
        )
        trace["rounds"].append(
            {"feedback": feedback, "revision": revision, "decision": decision, "votes": votes}
        )
        if decision != "accepted":
            trace["stop"] = decision
            break
        best = revision
    return Answer(best, trace)
