"""M3ID and ICD, against their formulas on plain transformers."""

import asyncio
import math
from dataclasses import replace

import pytest
import torch

from tests.support.data import chat, photo
from volcano_ray import MethodSettings

ASKED = chat(photo(1), "Describe the image.")


def generated(replica, **settings):
    answering = replica.answer(ASKED, MethodSettings(max_new_tokens=24, **settings), logprobs=0)
    return asyncio.run(answering).completion.tokens


def check(tokens, contrasted, seeing):
    plausible = seeing.softmax(1) >= 0.1 * seeing.softmax(1).amax(1, keepdim=True)
    wanted = contrasted.where(plausible, -math.inf).log_softmax(1).max(1)
    assert [token.id for token in tokens] == wanted.indices.tolist()
    assert [token.logprob for token in tokens] == pytest.approx(wanted.values.tolist(), abs=2e-3)
    assert not wanted.values.allclose(seeing.log_softmax(1).amax(1), atol=0.05)


@pytest.mark.parametrize(("forgetting", "confidence"), [(0.02, 1), (0.2, 0.3)])
def test_m3id(smolvlm, smolvlm_oracle, forgetting, confidence):
    tokens = generated(smolvlm, mode="m3id", forgetting=forgetting, confidence=confidence)
    seeing, blind = (
        smolvlm_oracle.logits(each, [token.id for token in tokens]).double().log_softmax(1)
        for each in (ASKED, chat(None, "Describe the image."))
    )
    g = torch.exp(-forgetting * torch.arange(len(tokens)))[:, None]
    is_applied = seeing.amax(1, keepdim=True) < math.log(confidence)
    check(tokens, seeing + is_applied * (1 - g) / g * (seeing - blind), seeing)


def test_icd(llava, llava_oracle):
    tokens = generated(llava, mode="icd")
    plain, confused = (
        llava_oracle.logits(each, [token.id for token in tokens]).double()
        for each in (ASKED, replace(ASKED, system="You are a confused object detector."))
    )
    check(tokens, 2 * plain - confused, plain)
