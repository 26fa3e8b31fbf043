"""The base model's layers as its safetensors files name them. No engine is needed for this."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError

from slotwise.adapters.files import OPAQUE, map_safetensors
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.engine import LayerSize

# transformers nests a multimodal model's parts differently from release to release.
_WRAPPERS = {"model", "language_model", "text_model", "vision_model"}
# Inside these, transformers renames and stacks a checkpoint's layers while it loads them.
_MIXTURE = re.compile(r"(.*\.\d+)\.\w+\.(experts|gate|router|shared_experts?)(\..+)?")
_EMBEDDING = re.compile(r"embed_tokens|embed_in|word_embeddings|wte|wpe|embeddings?|tok_embeddings")
_HEADS = ("lm_head", "embed_out")


def is_head(layer: str) -> bool:
    return layer.rpartition(".")[2] in _HEADS


def is_embedding(layer: str) -> bool:
    return bool(_EMBEDDING.fullmatch(layer.rpartition(".")[2]))


def local_folder(model: str, revision: str | None) -> Path | None:
    """Find a model's files without the network: it is a folder, or it is in the hub's cache."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # not a hub id
        return None
    return Path(config).parent if isinstance(config, str) else None


def model_config(model: str, revision: str | None) -> Json:
    """Return a model's config.json, or nothing if it cannot be read on this machine."""
    folder = local_folder(model, revision)
    try:
        config = json.loads((folder / "config.json").read_bytes()) if folder else {}
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self._multimodal = any(f"{part}_config" in config for part in ("text", "vision", "audio"))
        self._quantised = "quantization_config" in config
        self._conv1d = config.get("model_type") == "gpt2"
        self._tensors: dict[str, Tensor] = {}
        for file in sorted(folder.glob("*.safetensors")):
            mapped = map_safetensors(file)
            self._tensors.update({self._key(name): tensor for name, tensor in mapped.items()})
        self._layers = {name.rpartition(".")[0] for name in self._tensors}
        self._roots = {name.partition(".")[0] for name in self._tensors}
        self._mixtures = {match[1] for name in self._layers if (match := _MIXTURE.fullmatch(name))}

    @classmethod
    def open(cls, model: str, revision: str | None) -> "Checkpoint | None":
        """Return None if the weights are elsewhere, or are not in safetensors."""
        folder = local_folder(model, revision)
        try:
            checkpoint = cls(folder) if folder else None
        except (OSError, ValueError, SafetensorError):
            return None
        return checkpoint if checkpoint and checkpoint._tensors else None

    def _key(self, name: str) -> str:
        if not self._multimodal:
            return name
        return ".".join(part for part in name.split(".") if part not in _WRAPPERS)

    def _find(self, layer: str) -> str | None:
        """Return the checkpoint's name for a layer of the model that transformers builds."""
        name = self._key(layer)
        if name in self._layers:
            return name
        # A checkpoint of the bare decoder, such as GPT-2's, lacks the first part of each name.
        root, _, rest = name.partition(".")
        if root in ("model", "transformer") and root not in self._roots and rest in self._layers:
            return rest
        if name in _HEADS:
            # A head that is tied to the embedding is not saved.
            heads = [other for other in self._layers if is_head(other)]
            tied = [other for other in self._layers if is_embedding(other) and "wpe" not in other]
            return min(heads or tied, key=len, default=None)
        return None

    def _size(self, name: str, embeds: bool) -> LayerSize | None:
        weight = self._tensors.get(f"{name}.weight")
        if weight is None or len(weight.shape) != 2:
            return None
        if self._quantised and (weight.dtype == OPAQUE or weight.shape[1] == 1):
            return None  # several values may be packed into one
        rows, columns = weight.shape
        # An embedding and a Conv1D layer have a row for each input; a linear one, for each output.
        if embeds or (self._conv1d and ".c_" in name):
            return LayerSize(rows, columns)
        return LayerSize(columns, rows)

    def sizes(self, layers: Collection[str]) -> dict[str, LayerSize | None]:
        found: dict[str, LayerSize | None] = {}
        for layer in layers:
            if name := self._find(layer):
                found[layer] = self._size(name, is_embedding(layer))
            elif (match := _MIXTURE.fullmatch(self._key(layer))) and match[1] in self._mixtures:
                found[layer] = None
        return found

    def weight(self, name: str) -> Tensor | None:
        layer, _, parameter = name.rpartition(".")
        return self._tensors.get(f"{self._find(layer)}.{parameter}")
