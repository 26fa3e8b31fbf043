"""Reads a model's sentence-transformers files, and refuses by name what would not be applied."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from slotwise.common.errors import LoadError, show
from slotwise.engines.base import model_file
from slotwise.engines.sentence import schemas
from slotwise.settings.model import Settings

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# For each transformer_task: the model's output, and the name under which the next module gets it.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_LAYERS: dict[str, type[schemas.Schema]] = {
    "Dense": schemas.DenseConfig,
    "LayerNorm": schemas.LayerNormConfig,
    "Normalize": schemas.NormalizeConfig,
    "Dropout": schemas.DropoutConfig,
}

Find = Callable[[str], Path | None]  # gives one of the model's files by name, if it has it
_Schema = TypeVar("_Schema", bound=schemas.Schema)


class Layer(NamedTuple):
    """A module that follows the pooling."""

    config: schemas.Schema
    folder: str
    weights: Path | None


@dataclass
class SentenceFiles:
    """The defaults describe a model that has no such files."""

    exist: bool = False
    model: schemas.ModelConfig = field(default_factory=schemas.ModelConfig)
    transformer: schemas.TransformerConfig = field(default_factory=schemas.TransformerConfig)
    modes: list[schemas.Mode] = field(default_factory=list)
    include_prompt: bool = True
    layers: list[Layer] = field(default_factory=list)
    # A last Normalize module is not among the layers, because a request may turn it off.
    normalizes: bool = True
    logit_score: schemas.LogitScoreConfig | None = None

    @property
    def message(self) -> schemas.Modality | None:
        modalities = self.transformer.modality_config
        return modalities.message if modalities else None


def unsupported(name: str, what: str) -> LoadError:
    return LoadError(
        f"the model's {name} has {what}, which is not supported; save the model without it"
    )


def _read_json(find: Find, name: str) -> Any:
    file = find(name)
    try:
        return json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise LoadError(f"the model's {name} is not JSON: {error}") from None


def _validate(schema: type[_Schema], name: str, content: Any) -> _Schema:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
    key = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
    if fault["type"] == "missing":
        raise LoadError(f"the model's {name} is missing, or lacks {key}; copy the whole model")
    raise unsupported(name, f"{key or 'the content'} set to {show(fault['input'])}")


def _read(find: Find, name: str, schema: type[_Schema]) -> _Schema:
    return _validate(schema, name, _read_json(find, name))


def _read_modules(find: Find) -> list[tuple[str, str]]:
    """Return each module's kind and folder."""
    listed = _read_json(find, MODULES)
    if not isinstance(listed, list):
        raise unsupported(MODULES, "something other than a list")
    modules, names = [], set()
    for item in listed:
        entry = _validate(schemas.ModuleEntry, MODULES, item)
        if entry.type not in schemas.MODULE_KINDS:
            raise unsupported(MODULES, f"the module {entry.type}")
        kind, path = schemas.MODULE_KINDS[entry.type], PurePosixPath(entry.path)
        # The engines load the transformer from the top of the model's folder.
        if path.is_absolute() or ".." in path.parts or (kind == "Transformer" and path.parts):
            raise unsupported(MODULES, f"a {kind} module at the path {show(entry.path)}")
        if entry.name in names:
            raise unsupported(MODULES, f"two modules with the name {show(entry.name)}")
        names.add(entry.name)
        modules.append((kind, entry.path))
    return modules


def _transformer_task(kinds: list[str], embeds: bool) -> str:
    """Check the order of the modules, and return the transformer_task that it needs."""
    if embeds and kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= set(_LAYERS):
        return "feature-extraction"
    if not embeds and kinds == ["Transformer"]:
        return "sequence-classification"
    if not embeds and kinds == ["Transformer", "LogitScore"]:
        return "text-generation"
    if embeds:
        supported = f"Transformer, Pooling, then any of {', '.join(_LAYERS)}"
    else:
        supported = "Transformer, alone or followed by LogitScore"
    raise LoadError(
        f"the model's {MODULES} has the modules [{', '.join(kinds)}]; "
        f"this option.task supports {supported}"
    )


def _read_transformer(find: Find, task: str) -> schemas.TransformerConfig:
    name = next((n for n in _TRANSFORMER_CONFIGS if _read_json(find, n)), _TRANSFORMER_CONFIGS[0])
    config = _read(find, name, schemas.TransformerConfig)
    if config.transformer_task != task:
        raise unsupported(name, f"transformer_task set to {show(config.transformer_task)}")
    if modalities := config.modality_config:
        output, passed_as = _OUTPUTS[task]
        used = modalities.message or modalities.text
        if not used or used.method_output_name != output:
            raise unsupported(name, f"a modality_config whose method_output_name is not {output}")
        if config.module_output_name != passed_as:
            raise unsupported(name, f"module_output_name set to {show(config.module_output_name)}")
    return config


def _read_model(find: Find, embeds: bool) -> schemas.ModelConfig:
    config = _read(find, MODEL_CONFIG, schemas.ModelConfig)
    needed = "SentenceTransformer" if embeds else "CrossEncoder"
    if config.model_type != needed:
        raise LoadError(
            f"the model's {MODEL_CONFIG} has model_type {show(config.model_type)}, "
            f"but this option.task needs a {needed}"
        )
    # The library gives every embedder these two prompts, empty unless the file has them.
    config.prompts = ({"query": "", "document": ""} if embeds else {}) | config.prompts
    default = config.default_prompt_name
    if default is not None and default not in config.prompts:
        raise unsupported(MODEL_CONFIG, f"default_prompt_name {show(default)} but no such prompt")
    return config


def _read_layer(find: Find, kind: str, folder: str) -> Layer:
    config = _read(find, f"{folder}/config.json", _LAYERS[kind])
    if kind in ("Normalize", "Dropout"):
        return Layer(config, folder, None)
    weights = find(f"{folder}/model.safetensors") or find(f"{folder}/pytorch_model.bin")
    if not weights:
        raise LoadError(f"the model's {folder} has no weights; copy the whole model")
    return Layer(config, folder, weights)


def _read_files(find: Find, embeds: bool) -> SentenceFiles:
    if not find(MODULES):
        for name in (MODEL_CONFIG, _TRANSFORMER_CONFIGS[0]) if embeds else ():
            if find(name):
                raise LoadError(f"the model has {name} but no {MODULES}; copy the whole model")
        return SentenceFiles()
    model, modules = _read_model(find, embeds), _read_modules(find)
    task = _transformer_task([kind for kind, _ in modules], embeds)
    files = SentenceFiles(True, model, _read_transformer(find, task), normalizes=False)
    for kind, folder in modules[1:]:
        if kind == "Pooling":
            pooling = _read(find, f"{folder}/config.json", schemas.PoolingConfig)
            files.modes, files.include_prompt = pooling.modes, pooling.include_prompt
        elif kind == "LogitScore":
            files.logit_score = _read(find, f"{folder}/config.json", schemas.LogitScoreConfig)
        else:
            layer = _read_layer(find, kind, folder)
            if kind != "Dropout":
                files.layers.append(layer)
    while files.layers and isinstance(files.layers[-1].config, schemas.NormalizeConfig):
        files.normalizes = True
        files.layers.pop()
    return files


def own_folder(settings: Settings) -> Path | None:
    """If option.model_id is an adapter that the library saved, its files replace its base's."""
    folder = settings.peft_folder
    return folder if folder and (folder / MODULES).is_file() else None


def read_sentence_files(settings: Settings) -> SentenceFiles:
    folder = own_folder(settings)

    def find(name: str) -> Path | None:
        if folder:
            return folder / name if (folder / name).is_file() else None
        return model_file(settings, name)

    return _read_files(find, settings.task == "embed")
