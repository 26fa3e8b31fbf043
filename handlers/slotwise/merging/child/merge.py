"""Has peft load and merge an adapter, and checks the saved model against peft's own outputs."""

import dataclasses
import gc
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

from slotwise.adapters.config_keys import effective_keys
from slotwise.adapters.files import BadAdapterError, read_config, read_tensors
from slotwise.common.errors import describe, show
from slotwise.common.tensors import Tensor
from slotwise.merging.child.base_model import load_base, load_config
from slotwise.merging.child.text_files import TextFiles
from slotwise.merging.job import Comparison, Job, MergeError

_SAMPLE = "The ferry leaves at 7:45, so we should be at the harbour by half past."
_MOST_NEW_IDS = 16  # in the sample
# The relative difference that rounding explains, with 32 bits and with fewer.
_EXACT, _ROUNDED = 1e-3, 0.1


def _read_peft_config(folder: Path) -> Any:
    """peft drops a key that a later release wrote, and would then compute something else."""
    saved, release = read_config(folder), f"peft {peft.__version__}"
    if saved.get("peft_type") not in list(peft.PeftType):
        raise MergeError(f"{release} does not know its peft_type {show(saved.get('peft_type'))}")
    config = peft.PeftConfig.from_pretrained(str(folder))
    if unknown := effective_keys(saved) - {field.name for field in dataclasses.fields(config)}:
        raise MergeError(f"{release} would ignore its {show(min(unknown))}; upgrade peft")
    config.inference_mode = True
    return config


def _is_saved_twice(key: str, tensors: Mapping[str, Tensor], unloaded: set[str]) -> bool:
    """peft saves a resized embedding or head under its wrapper's names too, and ignores those."""
    if key not in tensors or not (".modules_to_save." in key or ".token_adapter." in key):
        return False
    loaded = (tensors[other] for other in tensors.keys() - unloaded)
    return any(np.array_equal(tensor.array, tensors[key].array) for tensor in loaded)


def _load_adapter(model: Any, config: Any, job: Job, tensors: Mapping[str, Tensor]) -> Any:
    """This is PeftModel.from_pretrained in its two steps, as only the second says what it left."""
    renamed = getattr(model, "_checkpoint_conversion_mapping", None)
    torch.manual_seed(0)  # PiSSA's fast SVD is random, and every instance must get one model
    try:
        tuned = peft.get_peft_model(model, config)
        result = tuned.load_adapter(job.adapter, "default", torch_device="cpu", key_mapping=renamed)
    except KeyError as error:
        raise MergeError(f"it has no weights for {error}") from None
    except Exception as error:
        reason = " ".join(describe(error).split())[:400]
        raise MergeError(f"peft cannot load it onto its base: {reason}") from None
    unloaded = {key.replace(".default", "") for key in result.unexpected_keys}
    for key in sorted(unloaded):
        if not _is_saved_twice(key, tensors, unloaded):
            raise MergeError(f"peft would leave its {key} unloaded")
    if result.missing_keys:
        key = min(result.missing_keys).replace(".default", "")
        raise MergeError(f"it has no weights for {key}, so peft would make them up")
    return tuned.eval()


def _outputs(model: Any, ids: list[int]) -> tuple[str, torch.Tensor]:
    inputs = torch.tensor([ids], device=model.device)
    result = model(input_ids=inputs, attention_mask=torch.ones_like(inputs))
    if "logits" in result:
        return "logits", result["logits"].float().cpu()
    return "hidden states", result["last_hidden_state"].float().cpu()


def _untie_if_adapted(tuned: Any, embedding: Any, head: Any) -> None:
    """peft adapts each of two tied layers apart, but would merge both changes into one weight."""
    if head is None or head.weight is not embedding.weight:
        return
    for module in tuned.modules():
        is_adapted = getattr(module, "base_layer", None) in (embedding, head)
        if is_adapted and not hasattr(module, "trainable_tokens_delta"):  # that one keeps the tie
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
            return


def _merge_and_unload(tuned: Any) -> Any:
    try:
        merged = tuned.merge_and_unload(progressbar=os.isatty(2))
    except Exception as error:
        kind = tuned.active_peft_config.peft_type.value
        raise MergeError(f"peft cannot merge this {kind} adapter: {describe(error)}") from None
    for name, weight in merged.named_parameters():
        if weight.is_floating_point() and weight.itemsize > 1 and not weight.isfinite().all():
            raise MergeError(
                f"neither it nor its base has finite values for all of {name}; "
                "save a new head or new tokens' rows with it, as modules_to_save does"
            )
    # A trained copy of either layer ends their tie, and older releases of peft do not say so.
    head = merged.get_output_embeddings()
    if head is not None and not head.weight.is_set_to(merged.get_input_embeddings().weight):
        merged.config.tie_word_embeddings = False
        merged.config.get_text_config().tie_word_embeddings = False
    return merged


def _compare(saved: Any, ids: list[int], expected: torch.Tensor) -> Comparison:
    name, actual = _outputs(saved, ids)
    difference = actual - expected
    relative = float(difference.norm() / expected.norm().clamp(min=1.0))
    comparison = Comparison(name, len(ids), float(difference.abs().max()), relative)
    is_exact = saved.dtype == torch.float32 and not hasattr(saved, "hf_quantizer")
    if not relative <= (_EXACT if is_exact else _ROUNDED):
        raise MergeError(f"the merged model does not answer as the adapter does: {comparison}")
    return comparison


def _merge(job: Job, folder: Path, report: Callable[[str], None]) -> Comparison:
    adapter = Path(job.adapter)
    peft_config, tensors = _read_peft_config(adapter), read_tensors(adapter)

    report("loading the base model")
    try:
        config = load_config(job, tensors)
        text_files = TextFiles(job, config)
        new_ids = text_files.new_ids()
        model = load_base(job, config, tensors, new_ids)
    except (OSError, ValueError, ImportError) as error:
        raise MergeError(f"its base {job.base} or a tokenizer cannot be loaded: {error}") from None

    report("loading the adapter")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tuned = _load_adapter(model, peft_config, job, tensors)
    ids = [*text_files.tokenizer(_SAMPLE)["input_ids"], *new_ids[:_MOST_NEW_IDS]]
    _, expected = _outputs(tuned, ids)

    report("merging")
    _untie_if_adapted(tuned, embedding, head)
    model = _merge_and_unload(tuned)

    report("saving")
    try:
        model.save_pretrained(folder)
        text_files.save(model, folder)
    except (MergeError, BadAdapterError):
        raise
    except Exception as error:  # each library has its own error for a full disk
        raise MergeError(f"the merged model cannot be saved: {describe(error)}") from None
    kind = type(model)
    del model, tuned, embedding, head  # so that one copy of the weights is in memory at a time
    gc.collect()

    report("comparing the saved model with peft")
    saved, loading = kind.from_pretrained(
        folder,
        dtype="auto",
        output_loading_info=True,
        trust_remote_code=job.trust_remote_code,
        generation_config=transformers.GenerationConfig(),
    )
    if lost := [*loading["unexpected_keys"], *loading["missing_keys"]]:
        raise MergeError(f"the merged {min(lost)} does not fit a {kind.__name__}")
    return _compare(saved, ids, expected)


def merge(job: Job, folder: Path, report: Callable[[str], None]) -> Comparison:
    """Fill `folder` with a whole model, or raise MergeError."""
    verbosity = transformers.logging.get_verbosity()
    # The libraries warn of made-up and unused weights, which are either replaced or refused here.
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _merge(job, folder, report)
    except BadAdapterError as error:
        raise MergeError(str(error)) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
