"""Reads a checkpoint's tokenizer, chat template and end tokens as transformers does."""

from typing import Any

from transformers import AutoTokenizer

from volcano_ray.core.errors import InputError
from volcano_ray.models.loading.repository import Repository, read_json

_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")


def read_tokenizer(files: Repository) -> Any:
    folder = files.require("tokenizer_config.json").parent
    for name in () if files.find("tokenizer.json") else _TOKENIZER_FILES:
        files.find(name)
    files.require("tokenizer.json", "vocab.json", "tokenizer.model")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception
        raise InputError(f"cannot read the tokenizer in {folder}: {error}") from error


def read_template(files: Repository) -> str:
    """The processor's template. The tokenizer's own may know nothing of images, so comes last."""
    path = files.require("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
    if path.suffix == ".jinja":
        return path.read_text("utf-8")
    if not isinstance(source := read_json(path).get("chat_template"), str):
        raise InputError(f"{files.name} has no chat template")
    return source


def end_ids(files: Repository, tokenizer: Any) -> list[int]:
    """All that we follow of the generation config: its sampling and penalty are not used."""
    named = (files.json("generation_config.json") or {}).get("eos_token_id")
    ids = [tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    return list(dict.fromkeys(id for id in ids if id is not None))
