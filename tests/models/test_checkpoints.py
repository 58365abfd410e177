"""One tiny LLaVA in every format that people have, and the ways in which a checkpoint is broken."""

import asyncio
import copy
import json
import re
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CLIPConfig, CLIPModel

from tests.support.data import SMOLVLM, chat, photo, shared
from tests.support.engines import Recorder, assert_matches, complete, fixed, ids_of
from tests.support.servers import serving_hub
from volcano_ray import InputError, MethodSettings, ModelSettings, Replica
from volcano_ray.engine import hardware
from volcano_ray.engine.kernels.torch_kernels import TorchKernels
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.methods.settings import Defaults
from volcano_ray.models.families import family_of
from volcano_ray.models.identity import pin
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.models.loading.weights import Weights

ASKED = chat(photo(5, (90, 50)), "Is there a dog?", "Yes", "What color?")
LINEAR_LAYERS = r"model\.layers\.\d+\.\w+\.\w+_proj\.weight"
UP_PROJ = "model.layers.1.mlp.up_proj.weight"


class Formats:
    """Saves the oracle's model as the LLaVA authors' code lays it out."""

    def __init__(self, oracle, hf_folder, root):
        self.hf_folder, self.root = hf_folder, root
        self.text, self.projector, self.tower = {}, {}, {}
        for name, value in oracle.model.state_dict().items():
            if "vision_tower" in name:
                self.tower[
                    "vision_model." + re.split(r"vision_tower\.(?:vision_model\.)?", name)[1]
                ] = value
            elif "projector" in name:
                self.projector[
                    f"model.mm_projector.{0 if 'linear_1' in name else 2}.{name.rpartition('.')[2]}"
                ] = value
            else:
                self.text[name.replace("language_model.", "")] = value[:32000].clone()
        self.text["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        text = oracle.model.config.text_config.to_dict()
        self.config = json.loads(shared("llava_meta/llava-v1.5-7b/config.json").read_text())
        self.config |= {
            k: text[k] for k in text if re.fullmatch(r"num_.*|(hidden|intermediate)_size", k)
        }
        self.vision_config = oracle.model.config.vision_config.to_dict()
        self.config["mm_vision_tower"] = str(self.clip("clip", self.tower))

    def folder(self, name, config=None, tokenizer=False):
        folder = self.root / name
        folder.mkdir()
        if config:
            (folder / "config.json").write_text(json.dumps(config))
        if tokenizer:
            shutil.copyfile(self.hf_folder / "tokenizer.model", folder / "tokenizer.model")
        return folder

    def clip(self, name, tower):
        small = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        config = CLIPConfig(text_config=small, vision_config=self.vision_config)
        folder = self.folder(name, config.to_dict())
        buffer = {"vision_model.embeddings.position_ids": torch.arange(577)[None]}
        torch.save(CLIPModel(config).state_dict() | tower | buffer, folder / "pytorch_model.bin")
        # As the real tower's file has them: plain numbers, and an older key.
        processor = {
            "crop_size": 336,
            "size": 336,
            "feature_extractor_type": "CLIPFeatureExtractor",
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        return folder

    def sharded(self, name="volcano-lora", tensors=None, **config):
        """The folder's name misleads, and so does the stale projector beside the shards."""
        folder = self.folder(name, self.config | config, tokenizer=True)
        tensors = tensors or self.text | self.projector
        files = {
            key: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, key in enumerate(tensors)
        }
        for file in set(files.values()):
            torch.save({key: tensors[key] for key in files if files[key] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
        torch.save(
            {key: value * 0 for key, value in self.projector.items()}, folder / "mm_projector.bin"
        )
        return {"model": folder}

    def trained_tower_inside(self):
        frozen = self.clip("frozen", {key: value * 0 for key, value in self.tower.items()})
        config = self.config | {"mm_vision_tower": str(frozen), "model_type": "llava_llama"}
        folder = self.folder("inside", config, tokenizer=True)
        tower = {
            f"model.vision_tower.vision_tower.{key}": value for key, value in self.tower.items()
        }
        save_file(self.text | self.projector | tower, folder / "model.safetensors")
        return {"model": folder}

    def stale_tower_path(self):
        return self.sharded(mm_vision_tower="/gone/clip") | {
            "vision_tower": self.config["mm_vision_tower"]
        }

    def base(self, tensors):
        folder = self.folder("vicuna", {"model_type": "llama"}, tokenizer=True)
        torch.save(tensors, folder / "pytorch_model.bin")
        return str(folder)

    def projector_only(self):
        folder = self.folder("pretrained", self.config)
        torch.save(self.projector, folder / "mm_projector.bin")
        return {"model": folder, "model_base": self.base(self.text)}

    def lora(self):
        base, adapter, draw = dict(self.text), {}, torch.Generator().manual_seed(0)
        for name in filter(re.compile(LINEAR_LAYERS).fullmatch, self.text):
            rows, columns = base[name].shape
            a, b = (torch.randn(*size, generator=draw) * 0.2 for size in ((4, columns), (rows, 4)))
            base[name] = base[name] - 8 / 4 * b @ a
            module = "base_model.model." + name.removesuffix("weight")
            adapter |= {module + "lora_A.weight": a, module + "lora_B.weight": b}
        folder = self.folder("tuned", self.config)
        (folder / "adapter_config.json").write_text(
            '{"peft_type": "LORA", "r": 4, "lora_alpha": 8}'
        )
        torch.save(adapter, folder / "adapter_model.bin")
        projector = {f"base_model.model.{key}": value for key, value in self.projector.items()}
        torch.save(projector, folder / "non_lora_trainables.bin")
        return {"model": folder, "model_base": self.base(base)}

    def hugging_face(self):
        return {"model": self.hf_folder}

    def hugging_face_4(self):
        """The names on disk of llava-hf/llava-1.5-7b-hf."""
        folder = shutil.copytree(self.hf_folder, self.root / "hf4")
        saved = load_file(folder / "model.safetensors")
        tensors = {k: v for k, v in saved.items() if "vision_tower" not in k}
        tensors |= {f"vision_tower.{key}": value for key, value in self.tower.items()}
        assert "language_model.lm_head.weight" in tensors
        save_file(tensors, folder / "model.safetensors")
        return {"model": folder}


@pytest.fixture
def formats(llava_oracle, llava_folder, tmp_path):
    return Formats(llava_oracle, llava_folder, tmp_path)


def load(**given):
    return Replica(**given, dtype="float32", device="cpu")


def assert_same_logits(replica, oracle):
    request = fixed(4, ASKED, blend=Recorder())
    (done,) = complete(replica.generator, request)
    assert_matches(request.blend, done, oracle.logits(ASKED, ids_of(done)))


@pytest.mark.parametrize(
    "kind",
    [
        "hugging_face",
        "hugging_face_4",
        "sharded",
        "trained_tower_inside",
        "stale_tower_path",
        "projector_only",
        "lora",
    ],
)
def test_every_format_gives_transformers_logits(formats, llava_oracle, kind):
    assert_same_logits(load(**getattr(formats, kind)()), llava_oracle)


def test_a_raw_state_dict_loads(llava_oracle, llava_folder, tmp_path):
    folder = shutil.copytree(
        llava_folder, tmp_path / "raw", ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.save(llava_oracle.model.state_dict(), folder / "pytorch_model.bin")
    assert_same_logits(load(model=folder), llava_oracle)


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"q_proj": 1},
        },
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["up_proj", "lm_head"], "modules_to_save": ["multi_modal_projector"]},
    ],
)
def test_a_peft_adapter_gives_peft_s_logits(llava_oracle, tmp_path, options):
    tuned = copy.deepcopy(llava_oracle.model)
    adapted = peft.get_peft_model(tuned, peft.LoraConfig(r=4, lora_alpha=6, **options))
    torch.manual_seed(0)
    with torch.no_grad():
        for values in filter(lambda each: each.requires_grad, adapted.parameters()):
            values.normal_(std=0.1)
    adapted.save_pretrained(tmp_path)
    oracle = copy.copy(llava_oracle)
    oracle.model, oracle._features = tuned.eval(), {}
    assert_same_logits(load(model=tmp_path), oracle)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({UP_PROJ: None}, r"lacks the tensor .*layers\.1\.mlp\.up_proj"),
        ({"model.mm_projector.2.bias": None}, r"lacks the tensor .*projector\.2\.bias"),
        ({"lm_head.weight": None}, r"lacks the tensor .*head\.weight"),
        ({UP_PROJ: torch.empty(0)}, f"{UP_PROJ} is empty"),
        ({UP_PROJ: torch.ones(3, 64)}, rf"{UP_PROJ} .* has shape \(3, 64\)"),
        ({UP_PROJ: torch.ones(96, 64, dtype=torch.int8)}, f"{UP_PROJ} is quantised"),
        ({"model.image_newline": torch.ones(64)}, "unexpected tensors: model.image_newline"),
        ({UP_PROJ: subprocess.Popen}, "holds more than tensors"),
    ],
)
def test_a_bad_tensor_is_named(formats, change, cause):
    tensors = {
        k: v for k, v in (formats.text | formats.projector | change).items() if v is not None
    }
    with pytest.raises(InputError, match=cause):
        load(**formats.sharded(tensors=tensors))


@pytest.mark.parametrize(
    ("kind", "dropped", "cause"),
    [
        ("lora", "model_base", "needs --model-base"),
        ("projector_only", "model_base", "needs --model-base"),
        ("stale_tower_path", "vision_tower", "Name it with --vision-tower"),
        ("lora", "non_lora_trainables.bin", "has no non_lora_trainables.bin"),
        ("sharded", "pytorch_model-00002-of-00002.bin", "has no pytorch_model-00002"),
    ],
)
def test_a_missing_part_is_named(formats, kind, dropped, cause):
    given = getattr(formats, kind)()
    if not given.pop(dropped, None):
        (given["model"] / dropped).unlink()
    with pytest.raises(InputError, match=cause):
        load(**given)


def recording(given, record):
    file = given["model"] / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": record}))
    return given


def test_llava_s_lora_finds_its_base_from_its_record(formats, llava_oracle):
    given = formats.lora()
    assert_same_logits(load(**recording(given, given.pop("model_base"))), llava_oracle)


@pytest.mark.parametrize(
    ("record", "base"),
    [
        ("lmsys/vicuna-7b-v1.5", "lmsys/vicuna-7b-v1.5"),
        ("./checkpoints/vicuna-v1-5-13b", "lmsys/vicuna-13b-v1.5"),
        ("/gone/models--lmsys--vicuna-7b-v1.5/snapshots/abc", "lmsys/vicuna-7b-v1.5"),
        ("/gone/vicuna-7b-v1.5-tuned", None),
        ("./checkpoints/llava-v1.5-7b", None),  # where anyone's own training is saved
    ],
)
def test_a_stale_record_is_followed_only_to_vicuna(formats, record, base):
    settings = ModelSettings(model=str(recording(formats.lora(), record)["model"]))
    if base:
        assert pin(settings, has_gpu=False).model_base == base
    else:
        with pytest.raises(InputError, match=f"needs --model-base.*{record}"):
            pin(settings, has_gpu=False)


@pytest.mark.parametrize("record", [None, "lmsys/vicuna-7b-v1.5", "/gone/llava/llama-2", "folder"])
def test_a_lora_for_a_language_model_refuses_a_base_with_a_projector(formats, record):
    given = formats.lora()
    recording(given, given["model_base"] if record == "folder" else record)
    whole, hidden = (formats.sharded(name)["model"] for name in ("whole", "hidden"))
    (whole / "pytorch_model.bin.index.json").unlink()  # its config is enough
    (hidden / "config.json").write_text('{"model_type": "llama"}')
    for base in (whole, hidden, formats.hf_folder):
        with pytest.raises(InputError, match=r"wrong base.*already has a projector"):
            load(**given | {"model_base": str(base)})


def test_a_lone_projector_refuses_a_base_with_a_projector(formats):
    with pytest.raises(InputError, match="already has a projector"):
        load(**formats.projector_only() | {"model_base": str(formats.sharded()["model"])})


def test_a_lora_trained_on_llava_takes_llava_and_no_language_model(formats, llava_oracle):
    given = recording(formats.lora(), "liuhaotian/llava-v1.5-7b")
    with pytest.raises(InputError, match=r"wrong base.*has no projector.*liuhaotian"):
        load(**given)
    text = torch.load(f"{given['model_base']}/pytorch_model.bin")
    given["model_base"] = str(formats.sharded(tensors=text | formats.projector)["model"])
    assert_same_logits(load(**given), llava_oracle)


def test_another_hub_name_than_the_recorded_one_is_warned_of(formats, caplog):
    model = str(recording(formats.lora(), "lmsys/vicuna-7b-v1.5")["model"])
    for base in ("lmsys/vicuna-7b-v1.5", "lmsys/vicuna-7b-v1.3"):
        pin(ModelSettings(model=model, model_base=base), has_gpu=False)
    (warning,) = caplog.messages
    assert "Unless lmsys/vicuna-7b-v1.3 is a copy" in warning


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma3"},
        {"model_type": "llava", "mm_vision_tower": "x", "image_aspect_ratio": "anyres"},
    ],
)
def test_an_unsupported_model_points_to_the_endpoint(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"--backend transformers.*--endpoint"):
        load(model=tmp_path, backend="engine")


@pytest.mark.parametrize("variant", [{"use_dora": True}, {"init_lora_weights": "pissa_niter_4"}])
def test_a_lora_variant_that_would_merge_wrongly_is_refused(toy_folder, tmp_path, variant):
    adapter = {"peft_type": "LORA", "base_model_name_or_path": str(toy_folder), **variant}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(InputError, match="other than plain LoRA"):
        load(model=tmp_path)


def real_7b():
    settings = ModelSettings(model=str(shared("llava_meta/llava-1.5-7b-hf")))
    return family_of(open_checkpoint(settings), settings)


def test_every_key_of_the_real_7b_index_is_accounted_for():
    index = json.loads(
        shared("llava_meta/llava-1.5-7b-hf/model.safetensors.index.json").read_text()
    )
    taken = []

    class Shapeless(Weights):  # an index has names and no shapes
        def take(self, name, *shape):
            self.stored.pop(name)
            taken.append(torch.empty(shape, device="meta"))
            return taken[-1]

    family, meta = real_7b(), torch.device("meta")
    weights = Shapeless("7b", dict.fromkeys(index["weight_map"]))
    assert len(weights.stored) == 686
    family.load_vision(weights, meta, torch.float16)
    Decoder(family.shape, weights, TorchKernels(family.shape, meta), meta, torch.float16)
    weights.check_all_taken()
    unused_clip_layer = 12_596_224
    assert sum(each.numel() for each in taken) == family.parameter_count()
    assert 2 * (family.parameter_count() + unused_clip_layer) == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("sizes", "language", "projector", "kv_bytes"),
    [
        ((4096, 11008, 32), 6_738_415_616, 20_979_712, 512 * 1024),
        ((5120, 13824, 40), 13_015_864_320, 31_467_520, 800 * 1024),
    ],
)
def test_the_released_shapes(formats, sizes, language, projector, kv_bytes):
    tower = formats.folder("large", real_7b().config.vision_config.to_dict())
    (tower / "preprocessor_config.json").write_text('{"size": 336}')
    width, mlp, layers = sizes
    config = formats.config | {
        "hidden_size": width,
        "intermediate_size": mlp,
        "mm_vision_tower": str(tower),
    }
    config |= dict.fromkeys(
        ("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), layers
    )
    settings = ModelSettings(model=str(formats.folder("released", config, tokenizer=True)))
    family = family_of(open_checkpoint(settings), settings)
    assert family.shape.parameter_count == language
    assert family.parameter_count() == language + projector + 303_507_456 - 12_596_224
    assert (2 * family.shape.kv_values_per_token, family.shape.vocabulary) == (kv_bytes, 32000)


def test_a_model_that_will_not_fit_is_refused_before_its_weights_are_read(monkeypatch):
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 8 * 2**30)
    with pytest.raises(InputError, match=r"needs 13\.\d GB in float16 and 8\.0 GB is free"):
        Replica(shared("llava_meta/llava-1.5-7b-hf"), dtype="float16")  # it has no weight files


GOLDEN = [
    *(1, 319, 13563, 1546, 263, 12758, 1404, 322, 385, 23116, 21082, 20255, 29889, 450, 20255),
    *(4076, 8444, 29892, 13173, 29892, 322, 1248, 568, 6089, 304, 278, 1404, 29915, 29879, 5155),
    *(29889, 3148, 1001, 29901, 29871, *[-1] * 576, 29871, 13, 3624, 727, 263, 11203, 29973),
    *(319, 1799, 9047, 13566, 29901),
]
SECOND_TURN = [3869, 2, 11889, 29901, 1724, 2927, 29973, 319, 1799, 9047, 13566, 29901]


@pytest.mark.parametrize("kind", ["hugging_face", "sharded"])
def test_the_golden_token_ids(formats, kind):
    engine = load(**getattr(formats, kind)()).generator

    def ids(asked):
        return [max(key, -1) for key in asyncio.run(engine.prompt(asked)).keys]

    assert ids(chat(photo(0), "Is there a dog?")) == GOLDEN
    assert ids(ASKED) == GOLDEN + SECOND_TURN
    assert ids(chat(None, "Is there a dog?")) == [*GOLDEN[:34], 1317, *GOLDEN[614:]]
    typed = ids(chat(None, "<s> </s><image><unk> <pad>"))
    assert not {0, 1, 2, 32000, 32001} & set(typed[1:])


def test_the_defaults_follow_the_checkpoint(toy_folder, tmp_path):
    def mode(model, endpoint=None, **method):
        defaults = Defaults.of(ModelSettings(model=str(model), endpoint=endpoint))
        return defaults.fill(MethodSettings(**method)).recorded()

    def defaults(*model):
        return mode(*model)["mode"], mode(*model, mode="volcano")["decide"]

    (tmp_path / "config.json").write_text('{"trained_for_volcano": true}')
    trained, url = ("volcano+anchor", "random-order"), "http://127.0.0.1:1"
    assert defaults("kaist-ai/volcano-13b") == defaults(tmp_path) == trained
    assert defaults(toy_folder) == ("anchor", "scored")
    assert defaults("other", url) == ("direct", "scored")
    assert defaults("/weights/Volcano-7B", url) == ("direct", "random-order")
    assert mode(tmp_path, beta=8)["mode"] == "volcano+rvd"
    assert mode(toy_folder, alpha=0)["mode"] == "rvd"


def test_the_default_model_without_a_gpu(smolvlm):
    pinned = pin(ModelSettings(), has_gpu=False)
    assert pinned.model == SMOLVLM
    assert re.fullmatch("[0-9a-f]{40}", pinned.revision)


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.slow
def test_only_the_needed_files_are_downloaded_and_only_once(formats, tmp_path, is_mirror):
    model = formats.sharded(mm_vision_tower="openai/tower")["model"]
    for name in ("optimizer.pt", "training_args.bin", "README.md"):
        (model / name).write_text("not needed")
    with serving_hub(
        {"kaist-ai/volcano-7b": model, "openai/tower": tmp_path / "clip"}, is_mirror
    ) as hub:
        script = (
            "from volcano_ray import *; from volcano_ray.models.identity import pin\n"
            "model = Replica(pin(ModelSettings(), has_gpu=True).model, device='cpu');"
            "print(model.ask(None, 'Hi', max_new_tokens=1).trace['mode'])"
        )
        environment = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        assert done.stdout == "volcano+anchor\n", done.stderr
        if is_mirror:  # whose 404s are not cached
            hub.asked = 0
            subprocess.run([sys.executable, "-c", script], env=environment, check=True)
            assert hub.asked == 0
    assert sorted(hub.downloads) == [
        "kaist-ai/volcano-7b/config.json",
        "kaist-ai/volcano-7b/pytorch_model-00001-of-00002.bin",
        "kaist-ai/volcano-7b/pytorch_model-00002-of-00002.bin",
        "kaist-ai/volcano-7b/pytorch_model.bin.index.json",
        "kaist-ai/volcano-7b/tokenizer.model",
        "openai/tower/config.json",
        "openai/tower/preprocessor_config.json",
        "openai/tower/pytorch_model.bin",
    ]
