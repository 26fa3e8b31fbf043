import asyncio
import types
from dataclasses import dataclass

import torch
import transformers

from tensorrt_llm.executor import Executor, RequestError, RequestOutput
from tensorrt_llm.versions import release


@dataclass(kw_only=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    max_attention_window: list[int] | None = None
    sink_token_length: int | None = None
    free_gpu_memory_fraction: float = 0.9
    host_cache_size: int | None = None
    onboard_blocks: bool = True
    cross_kv_cache_fraction: float | None = None
    secondary_offload_min_priority: int | None = None
    event_buffer_max_size: int = 0
    enable_partial_reuse: bool = True
    dtype: str = "auto"
    tokens_per_block: int = 32


@dataclass(kw_only=True)
class BuildConfig:
    max_seq_len: int | None = None
    gather_context_logits: bool = False
    lora_config: object = None


@dataclass(kw_only=True, slots=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int | None = 32
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    embedding_bias: torch.Tensor | None = None
    logits_processor: object = None
    apply_batched_logits_processor: bool = False
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    top_k: int | None = None
    top_p: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: int | None = None
    top_p_decay: float | None = None
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int | None = None
    beam_search_diversity_rate: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    no_repeat_ngram_size: int | None = None
    min_p: float | None = None
    beam_width_array: list[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = True
    return_encoder_output: bool = False
    return_perf_metrics: bool = False
    additional_model_outputs: list[str] | None = None
    lookahead_config: object = None
    guided_decoding: GuidedDecodingParams | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def __post_init__(self):
        if (self.top_k or 0) < 0 or (self.temperature or 0) < 0 or not 0 <= (self.top_p or 0) <= 1:
            raise ValueError("top_k, top_p or temperature is out of range")


class LLM:
    _SHARED = frozenset(
        """pipeline_parallel_size context_parallel_size gpus_per_node moe_tensor_parallel_size
        moe_expert_parallel_size enable_attention_dp max_batch_size max_num_tokens max_seq_len
        max_input_len max_beam_width enable_chunked_prefill kv_cache_config enable_lora lora_config
        peft_cache_config guided_decoding_backend speculative_config scheduler_config
        gather_generation_logits num_postprocess_workers return_perf_metrics otlp_traces_endpoint
        orchestrator_type env_overrides""".split()
    )
    _OWN = frozenset(
        """disable_overlap_scheduler attn_backend stream_interval cuda_graph_config
        moe_config""".split()
    )
    _TENSORRT = False

    def __init__(
        self,
        model,
        tokenizer=None,
        tokenizer_mode="auto",
        skip_tokenizer_init=False,
        trust_remote_code=False,
        tensor_parallel_size=1,
        dtype="auto",
        revision=None,
        tokenizer_revision=None,
        **kwargs,
    ):
        known = self._SHARED | self._OWN
        if not self._TENSORRT:
            known |= {"enable_trtllm_sampler" if release() == (1, 0) else "sampler_type"}
        if release() >= (1, 3) and (
            self._TENSORRT or kwargs.get("sampler_type") == "TRTLLMSampler"
        ):
            raise ValueError("the TensorRT back end and TRTLLMSampler have been removed")
        if unknown := kwargs.keys() - known:
            raise ValueError(f"LLM got invalid argument: {unknown.pop()}")
        if not isinstance(kwargs.get("kv_cache_config", KvCacheConfig()), KvCacheConfig):
            raise ValueError("kv_cache_config must be a KvCacheConfig")
        self.args = types.SimpleNamespace(model=model, **kwargs)
        inner = transformers.AutoTokenizer.from_pretrained(tokenizer or model)
        self.tokenizer = types.SimpleNamespace(tokenizer=inner)
        self._executor = Executor(
            model,
            inner,
            has_lora=bool(kwargs.get("lora_config")),
            sampler=self._sampler(kwargs),
            reuses_blocks=kwargs.get("kv_cache_config", KvCacheConfig()).enable_block_reuse,
        )
        if release() == (1, 0):
            self.generate_async = self._generate_without_salt

    def _sampler(self, kwargs):
        if self._TENSORRT:
            return "tensorrt"
        if release() >= (1, 3):
            return "complete"
        draft = kwargs.get("speculative_config")
        if draft and draft.decoding_type in ("MTP", "Eagle"):  # it wins over sampler_type
            two_models = not getattr(draft, "eagle3_one_model", True)
            samples = two_models or getattr(draft, "allow_advanced_sampling", False)
            return "TorchSampler" if samples else "greedy"
        if kwargs.get("enable_trtllm_sampler") or kwargs.get("sampler_type") == "TRTLLMSampler":
            return "TRTLLMSampler"
        return "greedy" if release() == (1, 0) else "TorchSampler"

    def _generate_without_salt(
        self, inputs, sampling_params=None, lora_request=None, streaming=False
    ):
        return LLM.generate_async(self, inputs, sampling_params, lora_request, streaming=streaming)

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        prompt_adapter_request=None,
        streaming=False,
        kv_cache_retention_config=None,
        disaggregated_params=None,
        trace_headers=None,
        _postproc_params=None,
        scheduling_params=None,
        cache_salt=None,
    ):
        if self._executor.is_shutdown():
            raise RuntimeError("LLM is shutting down")
        if not isinstance(sampling_params, SamplingParams) or not isinstance(inputs, list):
            raise TypeError("this double takes token ids and SamplingParams")
        chunked = getattr(self.args, "enable_chunked_prefill", False)
        if len(inputs) > getattr(self.args, "max_num_tokens", 8192) and not chunked:
            raise RequestError("the prompt is longer than max_num_tokens")
        gathers = getattr(self.args, "gather_generation_logits", False)
        if self._TENSORRT and sampling_params.logprobs and not gathers:
            raise ValueError("logprobs needs gather_generation_logits=True")
        if sampling_params.end_id is None:  # set-up writes into the caller's object and its list
            sampling_params.end_id, *more = self._executor.end_ids
            if sampling_params.stop_token_ids is None:
                sampling_params.stop_token_ids = []
            if release() > (1, 0):
                sampling_params.stop_token_ids.extend(more)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = None
        result = RequestOutput(inputs, loop)
        self._executor.submit(result, sampling_params, lora_request, cache_salt)
        return result

    def shutdown(self):
        self._executor.doing_shutdown = True
