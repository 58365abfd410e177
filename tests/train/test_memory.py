"""The memory that a plan needs, and where its workers go."""

import re
from dataclasses import replace

import pytest
import synthetic
import yaml

from tests.support.data import ROOT
from tests.train.test_packing import trainable_of
from volcano_ray import InputError, ModelSettings
from volcano_ray.models.shape import DecoderShape
from volcano_ray.runtime.pool import plan_pool
from volcano_ray.train import launch
from volcano_ray.train.memory import Machine, ModelSize, Plan
from volcano_ray.train.recipe import Recipe

GB = 10**9
L40S = Machine(host_bytes=64 * GB, gpu_bytes=48 * GB, places=1)
H100 = Machine(host_bytes=512 * GB, gpu_bytes=80 * GB, places=1)
EIGHT_A100S = Machine(host_bytes=512 * GB, gpu_bytes=40 * GB, places=8)


def plan(machine, workers=1, **recipe):
    shape = DecoderShape.of(synthetic.config("7b"), 32000)
    size = ModelSize(shape=shape, tower=303 * 10**6, projector=21 * 10**6, value_bytes=2)
    return Plan(
        size=size, machine=machine, recipe=Recipe(**recipe), workers=workers, most_workers=2
    )


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["llava", "qwen3"])
def test_the_count_of_trained_parameters_is_the_model_s(llava_folder, family_folder, name, lora):
    folder = llava_folder if name == "llava" else family_folder(name)
    family, model, _ = trainable_of(folder, lora=lora, lora_rank=4)
    size = ModelSize(
        shape=family.shape, tower=0, projector=family.vision_counts()[1], value_bytes=4
    )
    counted = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert size.trained(Recipe(lora=lora, lora_rank=4)) == pytest.approx(counted, rel=1e-3)


def test_7b_needs_zero_s_18_bytes_a_parameter_and_fits_the_training_node():
    assert 122 * GB < plan(H100).need.gpu < 135 * GB
    assert plan(EIGHT_A100S, 8).fits


@pytest.mark.parametrize(
    ("machine", "recipe", "lack", "advice"),
    [
        (H100, {}, "each GPU, which has 80", "--workers 2; or --lora; or --offload"),
        (L40S, {}, "each GPU, which has 48", "--workers 4 on a larger cluster; or --lora"),
        (
            L40S,
            {"offload": True},
            "a node, which has 64",
            "--workers 4 on a larger cluster; or --lora",
        ),
        (Machine(host_bytes=16 * GB, gpu_bytes=None, places=1), {}, "a node", "a smaller --model"),
    ],
)
def test_a_refusal_names_the_plans_that_fit(machine, recipe, lack, advice):
    refused = plan(machine, **recipe)
    with pytest.raises(InputError, match=f"{lack}.*What fits: {advice}.$"):
        refused.check()
    for workers in re.findall(r"\d+", advice):
        assert replace(refused, workers=int(workers)).fits
        assert not replace(refused, workers=int(workers) - 1).fits


def test_a_lora_s_base_is_sharded_only_where_it_does_not_fit():
    assert not plan(EIGHT_A100S, 8, lora=True).shards_base
    small_cards = plan(replace(EIGHT_A100S, gpu_bytes=16 * GB), 8, lora=True)
    assert small_cards.shards_base
    assert small_cards.fits


@pytest.mark.parametrize(
    ("asked", "number", "resources"),
    [(None, 8, {"GPU": 1, "training": 1}), (2, 2, {"GPU": 1, "training": 1}), (1, 1, {"GPU": 1})],
)
def test_several_workers_go_to_the_training_node(toy_folder, monkeypatch, asked, number, resources):
    launcher = yaml.safe_load((ROOT / "cluster/aws.yaml").read_text())
    monkeypatch.setattr("volcano_ray.runtime.autoscaler._launcher_config", lambda: launcher)
    monkeypatch.setattr("ray.nodes", list)
    monkeypatch.setattr("ray.available_resources", dict)
    workers = launch.plan_workers(ModelSettings(model=str(toy_folder)), asked)
    assert (workers.number, workers.resources) == (number, resources)
    pool = plan_pool(ModelSettings(model=str(toy_folder)), None)
    ((label, value),) = launcher["available_node_types"]["training"]["labels"].items()
    assert (pool.most, pool.labels) == (8, {label: f"!{value}"})
    assert workers.labels == (pool.labels if number == 1 else None)
