"""Every key that sentence-transformers' files may have, with the values that are applied or safe.

Anything that is not listed here stops the load. A key whose type is `None` or a single literal is
one that Slotwise does not apply, so only the library's default is allowed.
"""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# The library has moved its classes between releases. These are the packages that held each.
_PACKAGES = {
    "Transformer": ["base"],
    "Pooling": ["sentence_transformer"],
    "Dense": ["base"],
    "Normalize": ["base", "sentence_transformer"],
    "LayerNorm": ["sentence_transformer"],
    "Dropout": ["sentence_transformer"],
    "LogitScore": ["cross_encoder"],
}
_FILE_NAMES = {"LayerNorm": "layer_norm", "LogitScore": "logit_score"}
MODULE_KINDS = {f"sentence_transformers.models.{kind}": kind for kind in _PACKAGES} | {
    f"sentence_transformers.{package}.modules.{_FILE_NAMES.get(kind, kind.lower())}.{kind}": kind
    for kind, packages in _PACKAGES.items()
    for package in packages
}


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())


class ModuleEntry(Schema):
    """One item of modules.json."""

    idx: int = 0  # the library goes by the order of the list
    name: str
    path: str
    type: str
    kwargs: list[str] = Field(default=[], max_length=0)


class ModelConfig(Schema):
    """config_sentence_transformers.json."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    requirements: None = None
    # These do not change what the model computes. Precision is option.dtype's to decide.
    version: Any = Field(default=None, alias="__version__")
    similarity_fn_name: str | None = None
    keep_in_fp32_modules: list[str] | None = None


class Modality(Schema):
    method: Literal["forward"]
    method_output_name: str
    format: Literal["auto", "flat", "structured"] = "auto"


class Modalities(Schema):
    text: Modality | None = None
    message: Modality | None = None  # if it is there, every text goes through the chat template


class TemplateArguments(Schema):
    add_generation_prompt: bool = False
    restore_suffix: Literal[True] = True


class ProcessingArguments(Schema):
    chat_template: TemplateArguments = TemplateArguments()
    text: Schema = Schema()
    common: Schema = Schema()


class LoadArguments(Schema):
    trust_remote_code: bool = False  # the library, too, takes this only from its caller


class TransformerConfig(Schema):
    """sentence_bert_config.json."""

    transformer_task: str = "feature-extraction"
    modality_config: Modalities | None = None
    module_output_name: str | None = None
    processing_kwargs: ProcessingArguments | None = None
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    unpad_inputs: bool | None = None  # changes only the speed
    query_length: None = None
    document_length: None = None
    query_expansion: None = None
    tokenizer_name_or_path: None = None
    model_args: LoadArguments = LoadArguments()
    model_kwargs: LoadArguments = LoadArguments()
    tokenizer_args: LoadArguments = LoadArguments()
    processor_kwargs: LoadArguments = LoadArguments()
    config_args: LoadArguments = LoadArguments()
    config_kwargs: LoadArguments = LoadArguments()


class PoolingConfig(Schema):
    embedding_dimension: PositiveInt = Field(
        validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension")
    )
    pooling_mode: Mode | list[Mode] | None = None
    include_prompt: bool = True
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> list[Mode]:
        """Older files have a flag for each mode, and their vectors are joined in this order."""
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        flags: dict[Mode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        return [mode for mode, is_on in flags.items() if is_on] or ["mean"]


class NormalizeConfig(Schema):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class DenseConfig(Schema):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class LayerNormConfig(Schema):
    dimension: PositiveInt


class DropoutConfig(Schema):
    dropout: float = 0.2  # acts only in training


class LogitScoreConfig(Schema):
    """A language model's score: its logit for one next token, less its logit for another."""

    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


def torch_class(path: str) -> str | None:
    """Return the name of the class in torch.nn that a file means by this dotted path."""
    package, _, name = path.rpartition(".")
    known = ("torch.nn", "torch.nn.modules.activation", "torch.nn.modules.linear")
    return name if package in known else None
