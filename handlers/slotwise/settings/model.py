"""The settings themselves. docs/reference/settings.md is generated from these models."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from slotwise.common.errors import LoadError
from slotwise.settings.tenants import PerTenant

Mode = Literal["rolling", "async", "dynamic"]  # how DJL carries bytes
ReplyStyle = Literal["rolling", "tgi", "async", "dynamic"]  # which of LMI's shapes and defaults
EngineName = Literal["vllm", "trtllm", "torch"]
Task = Literal["generate", "embed", "classify", "rerank"]

# LMI's names for each task, and the hub's, which arrive through HF_TASK.
TASKS: dict[Task, tuple[str, ...]] = {
    "generate": ("auto", "text-generation", "generate", "conversational", "image-text-to-text"),
    "embed": ("text-embedding", "feature-extraction", "embed", "sentence-similarity"),
    "classify": ("classify", "text-classification"),
    "rerank": ("rerank", "text-ranking"),
}
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".engine")
POOLING_TASKS = "option.task=text-embedding, classify or rerank"

_DTYPES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
_DTYPES["float"] = "float32"


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    return _DTYPES.get(_lower(value), _lower(value))


def _task(value: Any) -> Any:
    for task, names in TASKS.items():
        if _lower(value) in names:
            return task
    raise ValueError("it must be text-generation, text-embedding, classify or rerank")


def _word_list(text: str | None) -> str | None:
    """Read a JSON list too, which is how vLLM takes one."""
    return ",".join(map(str, json.loads(text))) if text and text.startswith("[") else text


def _json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _degree(value: Any) -> Any:
    return None if _lower(value) == "max" else value


def _token_count(value: Any) -> Any:
    """Read vLLM's shorthand too: 8k is 8,000 and 8K is 8,192."""
    if value in ("auto", "-1"):
        return None
    scale = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}.get(str(value)[-1:])
    return int(float(value[:-1]) * scale) if scale else value


def _per_tenant(text: str | None) -> str | None:
    PerTenant.parse(text, 1)
    return text


_PerTenant = Annotated[str | None, AfterValidator(_per_tenant)]
_Lower = BeforeValidator(_lower)
_Count = Annotated[int, Field(ge=1)]
_Tokens = Annotated[_Count | None, BeforeValidator(_token_count)]
OUTPUT_FORMATS = ("json", "jsonlines", "sse", "json_chat", "jsonlines_chat", "sse_chat")


def _about(default: Any, text: str, **more: Any) -> Any:
    return Field(default, description=text, **more)


class Options(BaseModel):
    """The `option.*` keys that mean the same on every engine."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    model_id: str | None = _about(
        None, "A hub id, a folder or `s3://`. Unset, the model directory itself."
    )
    task: Annotated[Task, BeforeValidator(_task)] = _about(
        "generate", "Or `text-embedding`, `classify` or `rerank`. LMI's other names work too."
    )
    normalize: bool | None = _about(
        None, "Whether embeddings have length 1. Unset, as the model's own files say, else true."
    )
    revision: str | None = _about(None, "The hub revision.")
    trust_remote_code: bool = _about(False, "Run the code that comes with the model.")
    hf_token: SecretStr | None = _about(None, "A hub token; `HF_TOKEN` works too.")
    llm_engine: Annotated[Literal["auto", "vllm", "trtllm", "torch"], _Lower] = _about(
        "auto", "`auto` is the engine that `rolling_batch` names, else the first one installed."
    )
    dtype: Annotated[Literal["auto", "float16", "bfloat16", "float32"], BeforeValidator(_dtype)] = (
        _about("auto", "Also `fp16`, `bf16`, `fp32`. On the torch engine's CPU, `auto` is float32.")
    )
    tensor_parallel_degree: Annotated[_Count | None, BeforeValidator(_degree)] = _about(
        None, "Unset or `max`, every GPU, divided by the pipeline degree and `data_parallel_size`."
    )
    pipeline_parallel_degree: _Count = _about(1, "Pipeline stages.")
    max_rolling_batch_size: _Count = _about(
        32, "DJL's slots. 256 when `rolling_batch` is `vllm` or `trtllm`."
    )
    max_num_seqs: _Count | None = _about(
        None, "Sequences that the engine runs at once. Unset, `max_rolling_batch_size`."
    )

    enable_lora: bool = _about(False, "On by itself with `adapters/` or `adapter_store`.")
    max_loras: _Count = _about(4, "Adapters in one batch.")
    max_cpu_loras: _Count | None = _about(None, "Adapters in memory. Unset, `max_loras`.")
    max_lora_rank: _Count = _about(16, "The highest rank that an adapter may have.")
    adapter_roots: str | None = _about(
        None,
        "Native host: more places, comma-separated, that an adapter's `src` may be in. "
        "Each is a folder, `s3://bucket/prefix/` or `hf://organisation/`.",
    )
    adapter_code: Annotated[Literal["local", "none", "all"], _Lower] = _about(
        "local", "Whose model.py runs. `local` leaves out adapters from the store, S3 and the hub."
    )
    adapter_store: str | None = _about(
        None, "`s3://bucket/prefix/` or a folder, in which an unknown adapter is looked for."
    )
    adapter_store_refresh: float = _about(60, "Seconds between checks for a change.", gt=0)
    adapter_store_max_adapters: _Count = _about(512, "Adapters from the store that are kept.")
    adapter_store_max_bytes: _Count = _about(16 << 30, "The disk space that those may take.")
    adapter_max_bytes: _Count = _about(2 << 30, "The largest adapter that is fetched.")

    fair_scheduling: bool = _about(True, "`false` gives the engine each sequence as it arrives.")
    pause_sequences: bool = _about(
        True, "Pause a sequence of the tenant that is furthest ahead, for one that is owed a place."
    )
    tenant_header: str | None = _about(
        None,
        "A header or custom attribute that names the tenant. Unset, the tenant is the adapter.",
    )
    tenant_weights: _PerTenant = _about(None, "Shares of the tokens, such as `gold=3, *=1`.")
    tenant_max_running: _PerTenant = _about(
        None, "A tenant's sequences in the engine, such as `16` or `gold=64, *=16`."
    )
    tenant_max_pending: _PerTenant = _about(
        None, "A tenant's sequences running or waiting before a 429, written the same way."
    )
    tenant_tokens_per_minute: _PerTenant = _about(
        None, "A tenant's prompt and output tokens a minute before a 429, written the same way."
    )
    share_prefix_cache: bool = _about(
        False, "Let tenants hit one another's cached prompts, and so learn of them."
    )

    served_model_name: str = _about("lmi", "Names of the base model, comma- or space-separated.")
    chat_template: str | None = _about(None, "A Jinja template, or a file that holds one.")
    chat_template_content_format: Annotated[Literal["auto", "string", "openai"], _Lower] = _about(
        "auto", "Whether the template gets a message's content as text or as parts."
    )
    default_chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_json)] = _about(
        {}, 'Variables for the chat template, such as `{"enable_thinking": false}`.'
    )
    generation_config: str = _about(
        "auto", "`vllm` leaves the model's generation_config.json out of the defaults."
    )
    tool_call_parser: str | None = _about(
        None, "A name from vLLM's tool parser registry. Unset, the format is found at load."
    )
    enable_auto_tool_choice: bool = _about(True, 'Allow `tool_choice: "auto"`.')
    reasoning_parser: str | None = _about(
        None, "A name from vLLM's reasoning parser registry. Unset, the format is found at load."
    )
    enable_reasoning: bool = _about(True, "`false` leaves reasoning in the reply's text.")
    response_template: str | None = _about(
        None,
        "A response template of transformers, as JSON or a file. Unset, one is found at load.",
    )
    lmcache_config_file: str | None = _about(
        None, "vLLM: LMCache's configuration, relative to the model directory."
    )
    lmcache_auto_config: bool = _about(
        False, "vLLM: give LMCache the memory and disk that the model leaves, by LMI's formula."
    )

    allowed_media_domains: Annotated[str | None, AfterValidator(_word_list)] = _about(
        None, "Hosts, comma-separated, that pictures may be fetched from. Unset, none."
    )
    allowed_local_media_path: str | None = _about(
        None, "The folder that `file:` URLs may be in. Unset, none."
    )
    max_media_items: _Count = _about(32, "Pictures, sounds and videos in one request.")
    max_media_bytes: _Count = _about(48 << 20, "The size of their files together.")
    max_media_pixels: _Count = _about(100_000_000, "The pixels of its pictures together.")
    media_fetch_timeout: float = _about(10, "Seconds in which all of them must arrive.", gt=0)

    enable_stateful_sessions: bool = _about(True, "Open and close SageMaker's sessions.")
    sessions_expiration: float = _about(1200, "Seconds that a session lasts.", gt=0, le=1e9)
    sessions_path: str | None = _about(
        None, "The folder that records them. Unset, `/dev/shm/slotwise_sessions`."
    )
    max_sessions: _Count = _about(10_000, "Open sessions before a 429.")

    bedrock_compat: bool = _about(False, "Read a body with `prompt` in Bedrock's schema.")
    tgi_compat: bool = _about(False, "TGI's reply shapes. Rolling mode only, as in LMI.")
    output_formatter: str | None = _about(
        None,
        "`json`, `jsonlines` or `sse`, whatever `stream` says, or a function in model.py. "
        "The built-in names apply in rolling mode only, as in LMI.",
    )
    stream_format: Annotated[Literal["auto", "sse", "jsonlines"], _Lower] = _about(
        "auto", "`auto` keeps the mode's framing unless the client needs SSE."
    )
    max_stream_delay: float = _about(
        0.05,
        "Seconds that a streamed token may wait to share a write, on a busy server; 0 is never.",
        ge=0,
        le=1,
    )
    unknown_parameters: Annotated[Literal["error", "warn"], _Lower] = _about(
        "error", "`warn` logs an unknown request field and serves the request."
    )
    legacy_error_status: bool = _about(False, "Answer failures with 424, except 429 and 503.")

    request_timeout: float = _about(0, "Seconds that a request may take; 0 is no limit.", ge=0)
    enable_abort: bool = _about(False, 'Accept the body `{"abort": "ID"}`.')
    max_pending_requests: _Count = _about(2048, "Requests running or waiting before a 429.")
    max_pending_sequences: _Count = _about(16384, "The same bound on their sequences.")
    max_request_bytes: _Count = _about(64 << 20, "The largest body.")
    max_held_bytes: _Count = _about(
        1 << 30, "Large bodies and unread replies, together. At least 8 times the largest body."
    )
    stall_timeout: float = _about(
        120, "Seconds with work but no token before the engine is restarted; 0 is never.", ge=0
    )
    drain_timeout: float = _about(
        20, "Native host: seconds that running requests get after SIGTERM.", ge=0
    )
    api_key: SecretStr | None = _about(
        None, "Native host: the bearer token for every route but `/ping`, `/health` and the page."
    )
    admin_key: SecretStr | None = _about(
        None, "Native host: the bearer token for `/adapters`, `/batch` and `/metrics`."
    )
    allowed_origins: Annotated[str | None, AfterValidator(_word_list)] = _about(
        None, "Native host: origins, comma-separated, whose web pages may call it (CORS)."
    )
    log_format: Annotated[Literal["text", "json"], _Lower] = _about("text", "The log's format.")
    log_prompts: bool = _about(False, "Add the prompt to each request's log line.")
    cloudwatch_service: Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{1,255}$")] | None = _about(
        None, "Write [CloudWatch's metrics](monitoring.md) to the log, under this name."
    )


class TorchOptions(BaseModel):
    """The keys that only the torch engine reads."""

    device: str = _about("auto", "`cpu`, `cuda` or `cuda:N`. `auto` is CUDA if there is a GPU.")
    device_map: str | None = _about(None, "Passed to transformers; needs accelerate.")
    quantization: Literal["bitsandbytes4", "bitsandbytes8"] | None = _about(
        None, "Also spelt `quantize`; needs bitsandbytes."
    )
    tokenizer: str | None = _about(None, "A tokenizer other than the model's own.")
    attn_implementation: Literal["sdpa", "eager"] | None = _about(None, "Passed to transformers.")
    limit_mm_per_prompt: str | None = _about(None, 'The most pictures in a chat: `{"image": 4}`.')
    max_model_len: _Tokens = _about(None, "Prompt plus output. Unset, the model's own limit.")
    max_num_batched_tokens: _Tokens = _about(
        None,
        "Prompt tokens prefilled between two decode steps, or pooled at once. Unset, by device.",
    )
    max_batch_total_tokens: _Tokens = _about(
        None, "Tokens in the key-value cache. Unset, what fits a share of the free memory."
    )
    enable_prefix_caching: bool = _about(True, "Reuse the cache of a prompt's known beginning.")


class Settings(Options):
    """The options, with what follows from them and from where the handler runs."""

    model_config = ConfigDict(frozen=True)

    mode: Mode = "async"
    engine: EngineName = "torch"
    model_dir: Path = Path()
    engine_args: dict[str, str] = Field(default_factory=dict, repr=False)
    properties: dict[str, str] = Field(default_factory=dict, repr=False)  # for model.py's handle
    listed_names: list[str] = []  # vLLM's served names, which may hold blanks and commas
    in_vllm_server: bool = False  # as a plugin, where callers get vLLM's shapes and defaults
    listed_adapters: dict[str, str] = Field(default_factory=dict)  # by vLLM's --lora-modules
    other_api_keys: list[SecretStr] = Field(default_factory=list)  # --api-key takes several
    system_fingerprint: str | None = None  # as vLLM's own server made it
    peft_folder: Path | None = None  # the adapter that option.model_id named; see `peft.py`

    def changed(self, **values: Any) -> "Settings":
        return self.model_copy(update=values)

    @property
    def reply_style(self) -> ReplyStyle:
        """LMI has a handler for each mode, and each has its own reply shapes and defaults."""
        return "tgi" if self.mode == "rolling" and self.tgi_compat else self.mode

    @property
    def can_stream(self) -> bool:
        return self.mode != "dynamic"

    @property
    def served_names(self) -> list[str]:
        return self.listed_names or self.served_model_name.replace(",", " ").split() or ["lmi"]

    @property
    def base_names(self) -> set[str]:
        """Return the names that mean the base model, and so cannot be an adapter's."""
        return {"", "dummy", *self.served_names}

    @property
    def batch_size(self) -> int:
        return self.max_num_seqs or self.max_rolling_batch_size

    @property
    def pools(self) -> bool:
        return self.task != "generate"

    @property
    def names_a_parser(self) -> bool:
        return bool(self.tool_call_parser or (self.reasoning_parser and self.enable_reasoning))

    def engine_flag(self, name: str) -> bool:
        return self.engine_args.get(name, "").lower() == "true"

    @property
    def model(self) -> str:
        """Return the folder or hub id that the engine loads."""
        if not self.model_id:
            return str(self.model_dir)
        beside = self.model_dir / self.model_id
        return str(beside) if beside.is_dir() else self.model_id

    def read_chat_template(self) -> str | None:
        template = self.chat_template
        if not template or "{{" in template or "{%" in template:
            return template
        try:
            return (self.model_dir / template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise LoadError(
                f"option.chat_template={template} is neither a template nor a readable UTF-8 file"
            ) from None

    def read_response_template(self) -> dict[str, Any] | None:
        given = self.response_template
        if not given:
            return None
        try:
            text = given if given.startswith("{") else (self.model_dir / given).read_bytes()
            return dict(json.loads(text))
        except (OSError, ValueError, TypeError) as error:
            raise LoadError(
                f"option.response_template is neither a JSON object nor a file of one: {error}"
            ) from None


def find_adapters(model_dir: Path) -> list[Path]:
    """List the folders under adapters/. One that cannot be examined is listed, to be refused."""
    folder = model_dir / "adapters"
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in entries if entry.name[0] != "." and not os.path.isfile(entry)]


def find_aliases(model_dir: Path) -> list[Path]:
    files = sorted((model_dir / "adapters").glob("[!.]*.json"))
    return [file for file in files if os.path.isfile(file)]
