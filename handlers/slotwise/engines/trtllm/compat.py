"""Everything that is private to TensorRT-LLM, or that depends on its version."""

import importlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tensorrt_llm

from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.common.types import Json

# "speculative" is the sampler of the modes that draft and verify inside one model.
Sampler = Literal["TorchSampler", "TRTLLMSampler", "tensorrt", "speculative"]

_OLDEST, _NEWEST = (1, 0), (1, 3)
_FIRST_CANDIDATE_WITH_ONE_SAMPLER = 26
_LORA_CONFIG_MODULES = ("lora_helper", "lora_manager", "llmapi")
_DEFAULT_MAX_NUM_TOKENS = 8192
_DRAFTERS_THAT_KEEP_THE_SAMPLER = ("NGram", "AUTO", "UserProvided", "User_Provided")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length")
_BANS = ("no_repeat_ngram_size", "bad_words", "bad_token_ids")
TOP_P_DECAY = ("top_p_min", "top_p_decay", "top_p_reset_ids")
_BEYOND_TOP_K_AND_TOP_P = ("seed", "min_p", *_PENALTIES, *_BANS, *TOP_P_DECAY)


@dataclass(frozen=True, slots=True)
class Profile:
    """What the installed version does, with the back end and the sampler that were chosen."""

    version: str
    release: tuple[int, int]
    backend: str
    sampler: Sampler
    refusals: dict[str, str]
    scores_tokens: bool
    max_logprobs: int
    counts_min_tokens: bool  # whether min_tokens is compared with the output alone
    clamps_max_tokens: bool  # whether the worker lowers max_tokens to what its cache can hold
    greedy_only: str | None  # the reason, if it would ignore a temperature
    no_top_logprobs: str | None  # the reason, if it cannot name a position's best tokens


def installed_release() -> tuple[int, int]:
    """Return the release whose behaviour to expect, and refuse one that is not supported."""
    version = tensorrt_llm.__version__
    match = re.match(r"(\d+)\.(\d+)", version)
    release = (int(match[1]), int(match[2])) if match else (0, 0)
    if not _OLDEST <= release <= _NEWEST:
        raise LoadError(
            f"TensorRT-LLM {version} is not supported: Slotwise needs 1.0 to 1.3. "
            "Use an image with one of those, or change option.llm_engine"
        )
    candidate = re.match(r"1\.3\.0rc(\d+)", version)
    if candidate and int(candidate[1]) < _FIRST_CANDIDATE_WITH_ONE_SAMPLER:
        return (1, 2)  # these still have both samplers, and only some of 1.3's fixes
    return release


def llm_class(release: tuple[int, int], backend: str) -> Any:
    if backend == "pytorch":
        return tensorrt_llm.LLM
    if release >= (1, 3):
        raise LoadError(
            "TensorRT-LLM 1.3 has no TensorRT back end; set option.backend=pytorch and serve "
            "a Hugging Face checkpoint, or use TensorRT-LLM 1.2"
        )
    return importlib.import_module("tensorrt_llm._tensorrt_engine").LLM


def lora_config_class() -> Any:
    for name in _LORA_CONFIG_MODULES:
        try:
            return importlib.import_module(f"tensorrt_llm.{name}").LoraConfig
        except (ImportError, AttributeError):
            continue
    raise LoadError("option.enable_lora is refused: this TensorRT-LLM has no LoraConfig")


def speculative_config(given: Json) -> Any:
    """Build the config. Versions without `from_dict` take the dictionary itself."""
    base = importlib.import_module("tensorrt_llm.llmapi.llm_args").DecodingBaseConfig
    if hasattr(base, "from_dict"):
        return base.from_dict(dict(given))  # it removes keys from what it is given
    return given


def choose_sampler(release: tuple[int, int], backend: str, values: Json) -> None:
    """Change the constructor's sampler arguments to those that this release needs."""
    if backend != "pytorch":
        return
    if release == (1, 0):
        values.setdefault("enable_trtllm_sampler", True)  # the default one of 1.0 is always greedy
    if release >= (1, 3) and values.get("sampler_type") == "TRTLLMSampler":
        del values["sampler_type"]
        log.warning(
            "option.sampler_type=TRTLLMSampler is dropped: TensorRT-LLM 1.3 has one sampler, "
            "which applies seeds and penalties"
        )


def _speculation(release: tuple[int, int], config: Json | None) -> str | None:
    """Say whether a speculative mode brings a sampler of its own, and of which kind."""
    if not config:
        return None
    mode = config.get("decoding_type")
    if mode in _DRAFTERS_THAT_KEEP_THE_SAMPLER:
        return None
    if release >= (1, 3):
        return "one model"
    if mode == "DraftTarget":
        return None
    if config.get("eagle3_one_model") is False or config.get("mtp_eagle_one_model") is False:
        return "two models"
    return "one model"


def _sampler(backend: str, values: Json, speculation: str | None) -> Sampler:
    if backend != "pytorch":
        return "tensorrt"
    if speculation == "one model":
        return "speculative"
    if speculation == "two models":
        return "TorchSampler"
    if values.get("enable_trtllm_sampler") or values.get("sampler_type") == "TRTLLMSampler":
        return "TRTLLMSampler"
    return "TorchSampler"


def _takes_embedding_bias() -> bool:
    """Say whether this build takes a bias tensor. Older ones raise in the executor's loop."""
    source = Path(tensorrt_llm.__file__).parent / "_torch" / "pyexecutor" / "llm_request.py"
    return source.is_file() and b"_py_embedding_bias_1d" in source.read_bytes()


def _sampler_refusals(
    release: tuple[int, int], sampler: Sampler, speculation: str | None
) -> dict[str, str]:
    ignored: tuple[str, ...] = ()
    if release < (1, 3) and sampler in ("TorchSampler", "speculative"):
        ignored = _BEYOND_TOP_K_AND_TOP_P
    if sampler == "speculative":
        # 1.3 applies seeds and min_p here, and refuses by itself a penalty that it would ignore.
        ignored += (*_BANS, *TOP_P_DECAY, "logit_bias", "prompt_logprobs")
    if speculation:
        reason = "speculation's own sampler does not apply it; remove option.speculative_config"
    else:
        fix = "enable_trtllm_sampler=true" if release == (1, 0) else "sampler_type=TRTLLMSampler"
        reason = f"TensorRT-LLM's default sampler ignores it; set option.{fix}"
    return dict.fromkeys(ignored, reason)


def _release_refusals(release: tuple[int, int], backend: str, values: Json) -> dict[str, str]:
    refusals = {"priority": "TensorRT-LLM has no request priorities"}
    if release >= (1, 3):
        refusals["priority"] = "Slotwise passes no request priorities to TensorRT-LLM"
    if release == (1, 0):
        refusals["cache_salt"] = "it needs TensorRT-LLM 1.1"
        if backend == "pytorch" and not _takes_embedding_bias():
            refusals["logit_bias"] = "it can stop this build of 1.0; it needs TensorRT-LLM 1.1"
    if backend == "pytorch":
        if release < (1, 2):
            refusals["prompt_logprobs"] = "it needs TensorRT-LLM 1.2"
    elif not getattr(values.get("build_config"), "gather_context_logits", False):
        refusals["prompt_logprobs"] = 'set option.build_config={"gather_context_logits": true}'
    return refusals


def _greedy_only(release: tuple[int, int], sampler: Sampler, config: Json) -> str | None:
    if sampler != "speculative" or release >= (1, 3) or config.get("allow_advanced_sampling"):
        return None
    fix = "remove option.speculative_config"
    if release == (1, 2):
        fix = 'add "allow_advanced_sampling": true to option.speculative_config'
    return f"this speculative mode always decodes greedily; send temperature 0, or {fix}"


def _no_top_logprobs(release: tuple[int, int], sampler: Sampler) -> str | None:
    if sampler == "speculative" and release < (1, 3):
        return "speculation's own sampler gives no logprobs; remove option.speculative_config"
    if sampler != "TRTLLMSampler":
        return None
    fix = "remove option.sampler_type" if release == (1, 2) else "use TensorRT-LLM 1.2 or later"
    return f"TRTLLMSampler scores only the token that it sampled; ask for 0 of them, or {fix}"


def resolve(release: tuple[int, int], backend: str, values: Json, draft: Json | None) -> Profile:
    """Work out the profile from the constructor's arguments and the speculative config."""
    speculation = _speculation(release, draft) if backend == "pytorch" else None
    sampler = _sampler(backend, values, speculation)
    scores_tokens = backend == "pytorch" or bool(values.get("gather_generation_logits"))
    max_logprobs = 1 if backend == "pytorch" and release < (1, 2) else 20
    return Profile(
        version=tensorrt_llm.__version__,
        release=release,
        backend=backend,
        sampler=sampler,
        refusals={
            **_release_refusals(release, backend, values),
            **_sampler_refusals(release, sampler, speculation),
        },
        scores_tokens=scores_tokens,
        max_logprobs=max_logprobs if scores_tokens else 0,
        counts_min_tokens=release >= (1, 3) or sampler in ("TRTLLMSampler", "tensorrt"),
        clamps_max_tokens=release > (1, 0) or backend != "pytorch",
        greedy_only=_greedy_only(release, sampler, draft or {}),
        no_top_logprobs=_no_top_logprobs(release, sampler),
    )


def longest_prefill(profile: Profile, llm: Any) -> int | None:
    """Return the longest prompt that the PyTorch back end takes, or None if it sets no limit."""
    if profile.backend != "pytorch" or getattr(llm.args, "enable_chunked_prefill", False):
        return None
    per_rank = getattr(llm.args, "max_num_tokens", None) or _DEFAULT_MAX_NUM_TOKENS
    return int(per_rank * getattr(llm.args, "context_parallel_size", 1))


def request_error(result: Any) -> str | None:
    """From 1.3 a result can end with an error in an attribute instead of raising it."""
    error = getattr(result, "error", None)
    return str(error) if error else None


class ExecutorProbe:
    """Looks for a dead executor. There is no public sign, and each private one may be absent."""

    _SIGNS = ("mpi_futures", "_error_queue", "is_shutdown")

    def __init__(self, llm: Any) -> None:
        self._executor: Any = getattr(llm, "_executor", None)
        self.signs = [name for name in self._SIGNS if hasattr(self._executor, name)]

    def death(self) -> str | None:
        executor = self._executor
        if "mpi_futures" in self.signs and any(
            future.done() for future in executor.mpi_futures or ()
        ):
            return "a TensorRT-LLM worker has exited"
        if "_error_queue" in self.signs and not executor._error_queue.empty():
            return "a TensorRT-LLM worker has failed"
        if "is_shutdown" in self.signs and executor.is_shutdown():
            return "TensorRT-LLM has shut down"
        return None


def announce(profile: Profile, probe: ExecutorProbe, values: Json) -> None:
    """Log the paths that were chosen."""
    lora = values.get("lora_config")
    facts = {
        "treated_as": "{}.{}".format(*profile.release),
        "backend": profile.backend,
        "sampler": profile.sampler,
        "lora_config_from": type(lora).__module__ if lora else None,
        "death_signs": ",".join(probe.signs) or "none, so only option.stall_timeout",
        "refused": ",".join(sorted(profile.refusals)),
    }
    log.info("TensorRT-LLM %s", profile.version, extra={"facts": facts})
    if not profile.clamps_max_tokens and not values.get("max_seq_len"):
        log.warning(
            "TensorRT-LLM 1.0 may stop on a request whose max_tokens exceeds its KV cache; "
            "set option.max_seq_len to a length that fits"
        )
