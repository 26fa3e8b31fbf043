"""Whether the adapter that option.model_id names must be merged. The load and `check` ask here."""

import contextlib
import re
from pathlib import Path

from slotwise.adapters.checkpoint import (
    Checkpoint,
    is_embedding,
    is_head,
    local_folder,
    model_config,
)
from slotwise.adapters.files import (
    LORA_KEY,
    MERGE_COMMAND,
    BadAdapterError,
    NeedsMergeError,
    lora_layers,
    read_config,
    read_tensors,
)
from slotwise.adapters.mergeable import count_labels
from slotwise.adapters.own_tokens import added_tokens, check_vocabulary
from slotwise.adapters.vetting import vet
from slotwise.common.errors import LoadError
from slotwise.settings import parallel
from slotwise.settings.findings import Findings
from slotwise.settings.model import Settings

_HIGHEST_RANK_ON_VLLM = 512
_TOWER = re.compile(r"\b(visual|(vision|audio)_(tower|model)|multi_modal_projector|connector)\.")


def _open_base(folder: Path, settings: Settings, at_load: bool) -> Checkpoint | None:
    """Only the base's weights tell a trained embedding from a copy. The engine needs them too."""
    has_copies = not all(map(LORA_KEY.fullmatch, read_tensors(folder)))
    if has_copies and at_load and not Path(settings.model).is_dir():
        from huggingface_hub import snapshot_download

        wanted = ["config.json", "model*.safetensors"]
        with contextlib.suppress(Exception):  # whatever loads the base reports why it cannot
            snapshot_download(settings.model, revision=settings.revision, allow_patterns=wanted)
    return Checkpoint.open(settings.model, settings.revision)


def _vet(folder: Path, settings: Settings, base: Checkpoint | None, at_load: bool) -> None:
    try:
        vet(folder, settings, base)
    except BadAdapterError as error:
        if isinstance(error, NeedsMergeError) or not at_load:
            raise
        # The engine may have a layer that the checkpoint names otherwise, so it will judge those.
        vet(folder, settings, None)


def _check_without_the_base(folder: Path, settings: Settings) -> None:
    """The base's weights cannot be read, so what looks trained is taken to be."""
    if read_config(folder).get("modules_to_save"):
        raise NeedsMergeError("it has modules_to_save")
    rows = model_config(settings.model, settings.revision).get("vocab_size")
    for key, tensor in read_tensors(folder).items():
        layer = key.removesuffix(".weight").removesuffix(".base_layer")
        if rows and (is_embedding(layer) or is_head(layer)) and tensor.shape[:1] != (rows,):
            raise NeedsMergeError(f"its {layer} is resized")


def _check_tokens(folder: Path, settings: Settings, at_load: bool) -> None:
    if settings.pools and (folder / "modules.json").is_file():
        return  # the engines use the tokenizer that sentence-transformers saved
    named = settings.engine_args.get("tokenizer")
    source, revision = (named, None) if named else (settings.model, settings.revision)
    added, at_hand = set(added_tokens(folder)), local_folder(source, revision)
    if added <= set(added_tokens(at_hand) if at_hand else ()):
        return
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            source,
            revision=revision,
            trust_remote_code=at_load and settings.trust_remote_code,  # never in a check
            local_files_only=not at_load,
        )
    except Exception:  # the engine reports a tokenizer that cannot be loaded
        return
    check_vocabulary(folder, tokenizer)


def _check_what_vllm_leaves_out(folder: Path, settings: Settings) -> None:
    """Vetting learns these from a running engine, when it is too late to merge."""
    if (rank := read_config(folder)["r"]) > _HIGHEST_RANK_ON_VLLM:
        raise NeedsMergeError(f"its rank {rank} is above vLLM's highest")
    if not settings.engine_flag("enable_tower_connector_lora"):
        for layer in sorted(filter(_TOWER.search, lora_layers(folder))):
            raise NeedsMergeError(f"vLLM would leave out its {layer}")


def _check_settings(folder: Path, settings: Settings, reason: str) -> None:
    # vLLM's own server finds the task from the merged model.
    if count_labels(read_tensors(folder)) and not (settings.pools or settings.in_vllm_server):
        raise LoadError("option.model_id is a classifier; set option.task=classify or rerank")
    if not parallel.layout_of(settings).on_one_host:
        raise LoadError(
            f"option.model_id is an adapter that must be merged ({reason}), and the other hosts "
            f"would not have the result; run `{MERGE_COMMAND}`, and give every host that folder"
        )


def reason_to_merge(folder: Path, settings: Settings, *, at_load: bool) -> str | None:
    """Return None for a plain LoRA. Raise LoadError for what neither way can serve."""
    try:
        base = _open_base(folder, settings, at_load)
        _vet(folder, settings, base, at_load)
        if base is None:
            _check_without_the_base(folder, settings)
        _check_tokens(folder, settings, at_load)
        if settings.engine == "vllm":
            _check_what_vllm_leaves_out(folder, settings)
    except NeedsMergeError as error:
        _check_settings(folder, settings, error.reason)
        return error.reason
    except (BadAdapterError, OSError) as error:
        raise LoadError(f"option.model_id is an adapter that is unusable: {error}") from None
    return None


def predict_merge(settings: Settings, findings: Findings) -> None:
    if not settings.peft_folder:
        return
    try:
        reason = reason_to_merge(settings.peft_folder, settings, at_load=False)
    except LoadError as error:
        return findings.error(None, str(error))
    if reason:
        findings.warn(
            None,
            f"option.model_id will be merged into its base at each start ({reason}). That needs "
            f"the package peft, and memory and disk for the whole model; `{MERGE_COMMAND}` does "
            "it ahead of time",
        )
