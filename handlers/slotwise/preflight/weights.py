"""What a model's own files say that an engine would refuse."""

import json
import re
from pathlib import Path

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.settings.engine_keys import integer_of
from slotwise.settings.model import POOLING_TASKS, WEIGHT_SUFFIXES, Settings
from slotwise.settings.resolve import Resolution

_ENCODER = re.compile(r"(?i)bert|mpnet|electra")


def read_config(folder: Path) -> Json:
    """Return the language model's part of config.json, or nothing if the file is not at hand."""
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"config.json cannot be read: {error}") from None
    return {**config, **(config.get("text_config") or {})}


def weight_bytes(folder: Path) -> int:
    """A repository may hold its weights several times over, so the smallest set counts."""
    sets: dict[tuple[str, bool], int] = {}
    for file in folder.iterdir():
        if file.suffix in (".safetensors", ".bin") and file.name != "training_args.bin":
            kind = (file.suffix, file.name.startswith("consolidated"))
            sets[kind] = sets.get(kind, 0) + file.stat().st_size
    return min(sets.values(), default=0)


def uneven_heads(config: Json, settings: Settings, degree: int) -> str | None:
    heads = config.get("num_attention_heads")
    if settings.engine == "torch" or not isinstance(heads, int) or heads % degree == 0:
        return None
    return (
        f"the model's {heads} attention heads cannot be split over {degree} GPUs; "
        "set option.tensor_parallel_degree to a number that divides them"
    )


def _longer_than_the_model(config: Json, settings: Settings) -> str | None:
    text = settings.engine_args.get("max_model_len", "")
    own = config.get("max_position_embeddings", config.get("n_positions"))
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    is_overridden = {"hf_overrides", "rope_scaling"} & settings.engine_args.keys()
    if not isinstance(own, int) or is_scaled or is_overridden:
        return None
    if isinstance(stated := config.get("model_max_length"), int):
        own = max(own, stated)
    if (integer_of(text) or 0) <= own:
        return None
    return f"option.max_model_len={text} is above the model's limit of {own}"


def check_weights(resolution: Resolution, allows_long_context: bool) -> None:
    settings, findings = resolution.settings, resolution.findings
    folder, source = Path(settings.model), resolution.given.get("model_id")
    if settings.model.startswith("s3://") and settings.model.endswith((".tar.gz", ".tgz")):
        return findings.error(source, f"{source} is an archive; name the prefix of its files")
    try:
        config = read_config(folder)
    except LoadError as error:
        return findings.error(source, str(error))
    if not config:
        return
    name, problems = config.get("model_type"), []
    if config.get("is_encoder_decoder"):
        problems.append(f"{name} is an encoder-decoder, which is not supported")
    elif _ENCODER.search(str(name)) and not (settings.pools or config.get("is_decoder")):
        problems.append(f"{name} is an encoder, which does not generate text; set {POOLING_TASKS}")
    if too_long := not allows_long_context and _longer_than_the_model(config, settings):
        problems.append(too_long)
    if uneven := uneven_heads(config, settings, settings.tensor_parallel_degree or 1):
        problems.append(uneven)
    for problem in problems:
        findings.error(source, problem)


def missing_weights(settings: Settings) -> str | None:
    folder = Path(settings.model)
    if not any((folder / name).is_file() for name in ("config.json", "params.json")):
        is_inside = folder.is_relative_to(settings.model_dir) and not folder.is_file()
        return f"option.model_id names {folder}, which has no config.json" if is_inside else None
    if "load_format" in settings.engine_args:
        return None
    if any(file.suffix in WEIGHT_SUFFIXES for file in folder.iterdir()):
        return None
    return "the model has a config.json but no weights"
