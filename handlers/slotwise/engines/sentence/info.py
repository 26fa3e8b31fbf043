"""What admission and the service need to know of a model that embeds, classifies or reranks."""

from typing import Any

from tokenizers import normalizers

from slotwise.adapters.files import BadAdapterError, read_chat_template
from slotwise.common.errors import LoadError
from slotwise.engines.sentence import schemas
from slotwise.engines.sentence.files import MODULES, SentenceFiles, own_folder
from slotwise.engines.sentence.template import Template, choose_template
from slotwise.protocol.engine import Adapter, PoolingInfo
from slotwise.settings.model import Settings


def usual_length(files: SentenceFiles, tokenizer: Any) -> int:
    """Return the longest text that the model is meant for. Newer files keep it in the tokenizer."""
    return int(files.transformer.max_seq_length or tokenizer.model_max_length)


def apply_lower_case(files: SentenceFiles, tokenizer: Any) -> None:
    """The tokenizer does it, so that a special token in a text or a template keeps its case."""
    if not files.transformer.do_lower_case:
        return
    if not tokenizer.is_fast:
        raise LoadError("the model's do_lower_case needs a fast tokenizer; add its tokenizer.json")
    backend = tokenizer.backend_tokenizer
    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def logit_score(
    settings: Settings, files: SentenceFiles, config: Any, tokenizer: Any
) -> schemas.LogitScoreConfig | None:
    """Return the tokens by which a language model reranks, or None if it has a head for that."""
    score = files.logit_score
    is_language_model = (config.architectures or [""])[0].endswith("ForCausalLM")
    if settings.task == "rerank" and is_language_model and not files.exist:
        yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
        if {yes, no} & {None, tokenizer.unk_token_id}:
            raise LoadError(
                'a language model reranks by its tokens "yes" and "no", which this one lacks; '
                "save it as a CrossEncoder with a LogitScore module"
            )
        score = schemas.LogitScoreConfig(true_token_id=yes, false_token_id=no)
    if score:
        for name in ("true_token_id", "false_token_id"):
            if (getattr(score, name) or 0) >= config.get_text_config().vocab_size:
                raise LoadError(f"the model's LogitScore has a {name} outside its vocabulary")
    return score


def _named_activation(files: SentenceFiles, config: Any) -> str | None:
    """Return the class that a cross-encoder names, from wherever its release saved it."""
    path = (
        files.model.activation_fn
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    name = schemas.torch_class(path) if path else None
    if path and name not in ("Identity", "Sigmoid"):
        raise LoadError(
            f"the model's activation_fn {path} is not supported; save it with Sigmoid or Identity"
        )
    return name


def _labels(settings: Settings, config: Any, scores_by_logit: bool) -> list[str]:
    if scores_by_logit:
        return ["LABEL_0"]
    names = {str(index): name for index, name in config.id2label.items()}
    labels = [names.get(str(index), f"LABEL_{index}") for index in range(config.num_labels)]
    if settings.task == "rerank" and len(labels) != 1:
        raise LoadError(
            f"option.task=rerank needs a cross-encoder with one label, but this model has "
            f"{len(labels)}; use option.task=classify or text-embedding"
        )
    return labels


def pooling_info(
    settings: Settings, files: SentenceFiles, config: Any, tokenizer: Any
) -> PoolingInfo:
    """`config` is transformers' configuration of the model."""
    prompts = {name: prompt or "" for name, prompt in files.model.prompts.items()}
    texts: dict[str, Any] = {
        "prompts": prompts,
        "default_prompt_name": files.model.default_prompt_name,
        "template": choose_template(settings, files, tokenizer, config.model_type),
    }
    if settings.task == "embed":
        return PoolingInfo(
            "normalize",
            files.normalizes,
            forced_activates=settings.normalize,
            truncate_dim=files.model.truncate_dim,
            # The library leaves a prompt out of the pooling only where there is no template.
            skips_prompt=not (files.include_prompt or texts["template"]) and any(prompts.values()),
            **texts,
        )
    labels = _labels(settings, config, bool(logit_score(settings, files, config, tokenizer)))
    named, problem = _named_activation(files, config), getattr(config, "problem_type", None)
    separate = named == "Sigmoid" or len(labels) == 1 or problem == "multi_label_classification"
    is_regression = problem == "regression" and settings.task == "classify"
    activates = named == "Sigmoid" if named else not is_regression
    return PoolingInfo("sigmoid" if separate else "softmax", activates, labels, **texts)


def vet_adapter(settings: Settings, pooling: PoolingInfo, adapter: Adapter) -> None:
    """Refuse an adapter that would need other prompts, pooling or a template than the model's."""
    if own_folder(settings):
        return
    if (adapter.path / MODULES).exists():
        raise BadAdapterError(
            f"it has its own {MODULES}, but pooling and prompts cannot differ by adapter; serve it "
            "as option.model_id, or delete that file to use the base model's"
        )
    if isinstance(pooling.template, Template) and not settings.chat_template:
        own = read_chat_template(adapter.path)
        if own is not None and str(own).strip() != pooling.template.source.strip():
            raise BadAdapterError(
                "its chat template is not the model's, and this option.task has one for all "
                "adapters; set option.chat_template to the one to use"
            )
