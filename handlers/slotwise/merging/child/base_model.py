"""Loads the base as it was during training: with the adapter's kind of head, and its vocabulary.

transformers makes up the weights that a checkpoint lacks. Here they are set to NaN, so that any
which the adapter does not replace is found after the merge.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from slotwise.adapters.files import read_config, read_json
from slotwise.adapters.mergeable import count_labels
from slotwise.common.tensors import Tensor
from slotwise.merging.job import Job, MergeError

# Where PEFT saves a whole embedding or head, after the layer's name.
_WHOLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


def load_config(job: Job, tensors: Mapping[str, Tensor]) -> Any:
    """A trained head gives the number of labels, and a config.json beside it their names."""
    config = transformers.AutoConfig.from_pretrained(
        job.base, revision=job.revision, trust_remote_code=job.trust_remote_code
    )
    count = count_labels(tensors)
    if count is None:
        return config
    if count != config.num_labels:
        config.num_labels, config.problem_type = count, None
    own = read_json(Path(job.adapter), "config.json")
    if labels := own.get("id2label"):
        if set(labels) != set(map(str, range(count))):
            raise MergeError(
                f"its head has {count} labels, but the id2label of its config.json "
                f"does not have the ids 0 to {count - 1}"
            )
        config.id2label = {index: labels[str(index)] for index in range(count)}
        config.label2id = {label: index for index, label in config.id2label.items()}
    for key in ("problem_type", "pad_token_id"):
        if own.get(key) is not None:
            setattr(config, key, own[key])
    return config


def _candidates(job: Job, config: Any, tensors: Mapping[str, Tensor]) -> Iterator[Any]:
    """Yield the classes that the adapter may have been trained on, the likeliest first."""
    saved = read_config(Path(job.adapter))
    if count_labels(tensors) or saved.get("task_type") == "SEQ_CLS":
        yield transformers.AutoModelForSequenceClassification
        return
    named = (saved.get("auto_mapping") or {}).get("base_model_class")
    for name in filter(None, [named, *(config.architectures or ())]):
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            yield found
    yield transformers.AutoModelForCausalLM
    yield transformers.AutoModelForImageTextToText
    yield transformers.AutoModel


def _count_matches(job: Job, kind: Any, config: Any, tensors: Mapping[str, Tensor]) -> int:
    """Count the tensors that belong to a layer of this class of model. No weights are read."""
    with contextlib.suppress(ValueError, TypeError, AttributeError), torch.device("meta"):
        if hasattr(kind, "from_config"):
            empty = kind.from_config(copy.deepcopy(config), trust_remote_code=job.trust_remote_code)
        else:
            empty = kind(copy.deepcopy(config))
        names = (name for name, _ in empty.named_parameters(remove_duplicate=False))
        layers = tuple({f"base_model.model.{name.rpartition('.')[0]}." for name in names})
        return sum(key.startswith(layers) for key in tensors)
    return -1  # the family has no such class


def _saved_rows(model: Any, tensors: Mapping[str, Tensor]) -> int | None:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        if any(module is end for end in ends):
            for suffix in _WHOLE:
                if saved := tensors.get(f"base_model.model.{name}.{suffix}"):
                    return saved.shape[0]
    return None


def _resize(model: Any, tensors: Mapping[str, Tensor], new_ids: list[int]) -> None:
    before, needed = len(model.get_input_embeddings().weight), max(new_ids, default=-1) + 1
    rows = _saved_rows(model, tensors) or max(before, needed)
    if rows < needed:
        raise MergeError(
            f"its tokenizer has the id {needed - 1}, but its embedding has {rows} rows"
        )
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if layer is not None:
                layer.weight.data[before:] = math.nan


def load_base(job: Job, config: Any, tensors: Mapping[str, Tensor], new_ids: list[int]) -> Any:
    """`new_ids` are those of the tokens that the adapter's tokenizer adds."""
    kind = max(
        _candidates(job, config, tensors),
        key=lambda kind: _count_matches(job, kind, config, tensors),
    )
    is_classifier = count_labels(tensors) is not None
    model, report = kind.from_pretrained(
        job.base,
        config=config,
        revision=job.revision,
        trust_remote_code=job.trust_remote_code,
        dtype=job.dtype,
        ignore_mismatched_sizes=is_classifier,  # the base may have a head for other labels
        output_loading_info=True,
        # transformers would refuse to load or save a model for a wrong value in that file.
        generation_config=transformers.GenerationConfig(),
    )
    mismatched = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    made_up = {*report["missing_keys"], *mismatched}
    for name, weight in model.named_parameters():
        # An embedding does not go through BERT's pooler.
        if name in made_up and (is_classifier or "pooler" not in name):
            weight.data.fill_(math.nan)
    _resize(model, tensors, new_ids)
    return model
