"""The files of a model, in a folder or on the Hugging Face hub. Each is fetched when first used."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from volcano_ray.core.errors import InputError, VolcanoError

WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)

_HUB_NAME = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?")
_MODEL_FILES = (".json", ".model", ".bin", ".safetensors")


class Repository:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        folder = Path(name).expanduser()
        self.folder = folder if name and folder.is_dir() else None
        self._revision = revision
        self._unreachable = False
        if not self.folder and not _HUB_NAME.fullmatch(name):
            raise InputError(f"{name!r} is neither a folder nor a hub name such as owner/model")

    def find(self, *names: str) -> Path | None:
        """The first of `names` that exists. The cache is asked before the network."""
        if self.folder:
            return next((self.folder / n for n in names if (self.folder / n).is_file()), None)
        cached = self._cached(names)
        found = next((path for path in cached.values() if isinstance(path, str)), None)
        unknown = (name for name, path in cached.items() if path is None)
        found = found or next(filter(None, map(self._download, unknown)), None)
        if found is None:
            return None
        # Later files come from the same commit, even if the branch moves meanwhile.
        parts = Path(found).parts
        self._revision = parts[len(parts) - parts[::-1].index("snapshots")]
        return Path(found)

    def has(self, *names: str) -> bool:
        """Whether any of `names` exists. Downloads nothing, so it may be asked about weights."""
        if self.folder:
            return self.find(*names) is not None
        cached = self._cached(names).values()
        if any(isinstance(path, str) for path in cached):
            return True
        return any(map(self._is_on_hub, names))

    def require(self, *names: str) -> Path:
        if found := self.find(*names):
            return found
        wanted = " or ".join(names)
        if self._unreachable:
            raise InputError(
                f"cannot reach the Hugging Face hub for {wanted} of {self.name}, and it is not in "
                "the cache. Connect once to download it, or give the model as a folder."
            )
        where = "" if self.folder else " on the hub, or is not there at all"
        raise InputError(f"{self.name} has no {wanted}{where}")

    def optional(self, name: str) -> Path | None:
        """As `find`, but raises where the hub cannot be reached to say that the file is absent."""
        found = self.find(name)
        is_unknown = self._unreachable and self._cached((name,))[name] is None
        return self.require(name) if is_unknown else found

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return read_json(path) if path else None

    def adapter_config(self) -> dict[str, Any] | None:
        """PEFT's config, if any. The hub is not asked about a model whose weights are cached."""
        if not self.folder:
            cached = self._cached(("adapter_config.json", *WEIGHT_FILES))
            has_adapter, *has_weights = (isinstance(path, str) for path in cached.values())
            if any(has_weights) and not has_adapter:
                return None
        return self.json("adapter_config.json")

    def revision(self) -> str:
        """The hub's commit, or a fingerprint of a folder's model files."""
        if self.folder:
            return _fingerprint(self.folder)
        self.require("config.json", "adapter_config.json")
        return str(self._revision)

    def _cached(self, names: tuple[str, ...]) -> dict[str, object]:
        """For each name: its path, a mark that the hub lacks it, or None if that is unknown."""
        from huggingface_hub import try_to_load_from_cache

        return {n: try_to_load_from_cache(self.name, n, revision=self._revision) for n in names}

    def _is_on_hub(self, name: str) -> bool:
        from huggingface_hub import file_exists

        try:
            return not self._unreachable and file_exists(self.name, name, revision=self._revision)
        except Exception as error:  # if it is out of reach, `require` says so for a needed file
            self._unreachable = not _is_not_found(error)
            return False

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        if self._unreachable:
            return None
        try:
            return hf_hub_download(self.name, name, revision=self._revision)
        except errors.LocalEntryNotFoundError as error:
            self._unreachable = not _is_not_found(error.__cause__)
        except errors.EntryNotFoundError:
            pass
        except errors.HfHubHTTPError as error:
            raise InputError(
                f"{self.name} is not a folder, and the hub does not give it (HTTP "
                f"{error.response.status_code}). Check the name; a gated model needs HF_TOKEN."
            ) from error
        except OSError as error:
            raise VolcanoError(f"cannot download {name} of {self.name}: {error}") from error
        return None


def _is_not_found(error: BaseException | None) -> bool:
    """A mirror's 404 lacks the header by which the hub's client knows a missing file."""
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def _fingerprint(folder: Path, samples: int = 256, sample_bytes: int = 16384) -> str:
    """Hashes small files whole and evenly spaced samples of large ones: copies agree, and fast."""
    digest = hashlib.sha256()
    for path in sorted(p for p in folder.iterdir() if p.suffix in _MODEL_FILES and p.is_file()):
        size = os.path.getsize(path)
        digest.update(f"{path.name}:{size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(sample_bytes, size // samples)):
                file.seek(offset)
                digest.update(file.read(sample_bytes))
    return digest.hexdigest()[:40]
