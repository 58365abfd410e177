"""Penalties, top-k and schemas."""

import asyncio
import json

import jsonschema
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.support.data import chat, photo
from tests.support.servers import serving_chat
from volcano_ray import InputError, MethodSettings, Replica, Request, Sampling
from volcano_ray.core.chat import Token
from volcano_ray.core.spelling import spelling

ASKED = chat(photo(1), "Describe the image.")
SCHEMA = {
    "type": "object",
    "properties": {"dog": {"type": "boolean"}, "fur": {"enum": ["狗 😀", "café"]}},
    "required": ["dog", "fur"],
    "additionalProperties": False,
}


def together(replica, *samplings):
    async def everything():
        return await asyncio.gather(
            *(replica.generator.generate(Request((ASKED,), s)) for s in samplings)
        )

    return [[token.id for token in each.tokens] for each in asyncio.run(everything())]


def test_penalties_are_transformers_and_openai_s(llava, llava_oracle):
    settings = [
        {},
        {"repetition_penalty": 0.3},
        {"frequency_penalty": -0.4, "presence_penalty": -2},
    ]
    plain, repeating, counted = together(
        llava, *(Sampling(max_new_tokens=16, **s) for s in settings)
    )
    assert len({tuple(plain), tuple(repeating), tuple(counted)}) == 3
    prompt = [id for id in llava_oracle.inputs(ASKED)[0] if id < llava_oracle.vocabulary]
    for step, logits in enumerate(llava_oracle.logits(ASKED, repeating)):
        seen = torch.tensor([prompt + repeating[:step]])
        assert RepetitionPenaltyLogitsProcessor(0.3)(seen, logits[None]).argmax() == repeating[step]
    for step, logits in enumerate(llava_oracle.logits(ASKED, counted)):
        counts = torch.tensor(counted[:step], dtype=torch.long).bincount(minlength=len(logits))
        assert (logits + 0.4 * counts + 2 * (counts > 0)).argmax() == counted[step]


def test_the_repetition_penalty_is_as_strong_under_a_blend_of_log_probabilities(llava):
    def said(**settings):
        return llava.ask(photo(1), "Describe the image.", max_new_tokens=16, **settings).text

    penalised = said(mode="direct", repetition_penalty=0.3)
    assert (
        said(mode="m3id", forgetting=0, repetition_penalty=0.3) == penalised != said(mode="direct")
    )


def test_top_k_comes_before_top_p(llava, llava_oracle):
    limits = [(3, 1.0), (6, 0.5), (0, 1.0)]
    samplings = [
        Sampling(max_new_tokens=1, temperature=2, top_k=k, top_p=p, seed=seed)
        for k, p in limits
        for seed in range(60)
    ]
    drawn = [ids[0] for ids in together(llava, *samplings)]
    for at, (k, p) in enumerate(limits[:2]):
        kept = TopPLogitsWarper(p)(
            None, TopKLogitsWarper(k)(None, llava_oracle.logits(ASKED, [0]) / 2)
        )
        assert set(drawn[60 * at : 60 * at + 60]) == set(
            kept[0].isfinite().nonzero().flatten().tolist()
        )
    assert len(set(drawn[120:])) > 6


@pytest.mark.parametrize("mode", ["direct", "anchor", "rvd", "vcd", "m3id", "volcano", "verify"])
def test_every_mode_keeps_a_random_model_to_a_schema(llava, mode):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A dog."}]
    settings = {"json_schema": SCHEMA, "max_new_tokens": 48, "max_rounds": 1, "logprobs": True}
    answer = llava.ask(photo(1), "A dog?", history=history, mode=mode, temperature=1, **settings)
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert "".join(text for text, _ in answer.trace["logprobs"]) == answer.text
    assert ("unformatted" in answer.trace) == (mode in ("volcano", "verify"))
    assert not answer.trace.get("initial", "").startswith('{"dog"')


@pytest.mark.parametrize("schema", [{"type": "dog"}, {"$ref": "#/nowhere"}, "{", {"enum": []}])
def test_a_schema_that_cannot_be_kept_to_is_refused(schema):
    with pytest.raises(InputError, match="schema cannot be used"):
        MethodSettings(json_schema=schema)


def test_an_endpoint_is_sent_only_the_settings_that_are_given():
    with serving_chat(lambda *_: "{}") as server:
        remote = Replica("m", endpoint=server.url)
        remote.ask(None, "Hi")
        remote.ask(None, "Hi", top_k=3, presence_penalty=1, json_schema=SCHEMA)
    plain, full = server.requests
    assert full.keys() - plain.keys() == {"top_k", "presence_penalty", "response_format"}
    assert full["response_format"]["json_schema"]["schema"] == SCHEMA


@given(st.lists(st.text(" a\n", max_size=3), min_size=1, max_size=8), st.integers(0, 24))
def test_tokens_spell_the_answer_also_in_pieces(texts, cut):
    tokens = [Token(id, text) for id, text in enumerate(texts)]
    answer = "".join(texts).lstrip()[:cut].rstrip()
    whole = list(spelling(answer, tokens))
    assert "".join(token.text for token in whole) == answer
    for size in range(len(answer)):
        early = list(spelling(answer[:size], tokens, is_whole=False))
        assert early == whole[: len(early)]
