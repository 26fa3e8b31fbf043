"""Keys that are not Slotwise's own options: Java's, other spellings, and dead ones."""

# DJL reads these only with `option.` in front.
JAVA_OPTIONS = frozenset(
    """entryPoint handler async_mode rolling_batch mpi_mode model_loading_timeout predict_timeout
    parallel_loading pythonExecutable enable_venv use_passive_workers max_output_size modelName env
    """.split()
)
# DJL reads these only without it.
JAVA_BARE = frozenset(
    """engine batch_size max_batch_delay max_dynamic_batch_size minWorkers maxWorkers gpu.minWorkers
    gpu.maxWorkers cpu.minWorkers cpu.maxWorkers job_queue_size max_idle_time load_on_devices
    """.split()
)
# DJL reads these either way, or adds them itself.
JAVA_OTHER = frozenset(
    """retry_threshold required_memory_mb reserved_memory_mb gpu.required_memory_mb
    gpu.reserved_memory_mb log_request_metric metrics_aggregation metric_dimension error_rate_model
    model_dir device_id cluster_size is_peft_model batchifier translatorFactory translator
    application failed request_tracking_id requestId dynamic_adapters
    """.split()
)
JAVA = JAVA_OPTIONS | JAVA_BARE | JAVA_OTHER
JAVA_INTEGERS = frozenset(
    """batch_size max_batch_delay max_dynamic_batch_size minWorkers maxWorkers gpu.minWorkers
    gpu.maxWorkers job_queue_size max_idle_time retry_threshold model_loading_timeout
    predict_timeout max_rolling_batch_size tensor_parallel_degree pipeline_parallel_degree
    """.split()
)
JAVA_BOOLEANS = frozenset({"async_mode", "mpi_mode", "enable_lora", "enable_venv"})
JAVA_READS = JAVA_OPTIONS | JAVA_BARE | JAVA_INTEGERS | JAVA_BOOLEANS | {"model_id", "backend"}

ALIASES = {
    "model": "model_id",
    "quantize": "quantization",
    "tensor_parallel_size": "tensor_parallel_degree",
    "pipeline_parallel_size": "pipeline_parallel_degree",
    "max_rolling_batch_prefill_tokens": "max_num_batched_tokens",
    "cpu_offload_gb_per_gpu": "cpu_offload_gb",
    "max_num_queued_reqs": "max_pending_sequences",  # most of them wait in front of vLLM
}
TRTLLM_ALIASES = {
    "max_batch_size": "max_num_seqs",
    "max_model_len": "max_seq_len",
    "max_output_len": "max_seq_len",
    "max_rolling_batch_prefill_tokens": "max_num_tokens",
    "kv_cache_free_gpu_mem_fraction": "free_gpu_memory_fraction",
    "enable_kv_cache_reuse": "enable_block_reuse",
    "max_tokens_in_paged_kv_cache": "max_tokens",
    "enable_trt_overlap": "enable_overlap_scheduler",
}

NEURON = "n_positions unroll compiled_graph_path neuron_optimize_level context_length_estimate"
_SPECULATION = (
    "speculation stays off; to turn it on, write "
    'option.speculative_config={"model": "DRAFT_MODEL", "num_speculative_tokens": 4}'
)
BUILD_TIME = (
    "it applied when DJL compiled a TensorRT engine; serve a checkpoint quantised beforehand"
)


def _each(names: str, advice: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), advice)


# Keys of earlier LMI releases whose absence cannot change an answer. They warn.
DEAD = {
    **_each(
        """speculative_draft_model speculative_model speculative_length num_speculative_tokens
        draft_model_tp_size draft_model_id spec_length""",
        _SPECULATION,
    ),
    **_each(
        """long_lora_scaling_factors lora_extra_vocab_size use_v2_block_manager waiting_steps device
        record_acceptance_rate paged_attention max_sparsity max_splits awq_format awq_calib_size
        low_cpu_mem_usage disable_flash_attn sessions_s3url max_num_sequences""",
        "remove it",
    ),
    **_each(
        """smoothquant_alpha smoothquant_per_token smoothquant_per_channel multi_query_mode q_format
        calib_size calib_batch_size awq_block_size use_fp8_context_fmha use_fused_mlp
        use_custom_all_reduce logits_dtype num_checkpoint_workers num_engine_workers load_by_shard
        max_draft_len baichuan_model_version chatglm_model_version gpt_model_version""",
        BUILD_TIME,
    ),
    **_each(NEURON, "Neuron is not supported"),
    "priority_scope": "a priority always orders only its own tenant's requests; remove it",
    "stream_tool_calls": "a call's arguments always stream; remove it",
    "use_adapter_chat_template": "an adapter's own template always applies; remove it",
    "adapters": "adapters load from the model directory's adapters/ folder; remove it",
    "enable_streaming": 'set option.async_mode=true and send "stream": true in each request',
    "entry_point": "use option.entryPoint, which as a variable is OPTION_ENTRYPOINT",
    "chunked_read_timeout": "DJL reads it only from the variable SERVING_CHUNKED_READ_TIMEOUT",
}
# Keys of earlier LMI releases that asked for other weights or other answers. They stop the load.
REFUSED = {
    **_each("s3url trtllm_checkpoint_path", "use option.model_id"),
    **_each(
        "rotary_base rotary_dim rotary_scaling_type rotary_scaling_factor",
        "write it in the model's config.json",
    ),
    "max_new_tokens": "send max_new_tokens in each request",
    "stop_sequence": "send stop_sequences in each request",
    "decoding_strategy": "send the sampling options in each request",
}

# The engines' arguments that concern only speed, memory, placement, limits or logs. One of these
# warns on an engine that lacks it. Any other argument of another engine stops the load.
TUNING = frozenset(
    """enforce_eager gpu_memory_utilization block_size load_format download_dir
    async_scheduling compilation_config optimization_level performance_mode stream_interval
    enable_chunked_prefill enable_prefix_caching enable_sleep_mode fully_sharded_loras
    kv_cache_memory_bytes kv_cache_config kv_transfer_config num_gpu_blocks_override
    disable_custom_all_reduce distributed_executor_backend speculative_config scheduling_policy
    scheduler_config batch_scheduler_policy attention_backend attn_backend attn_implementation
    moe_backend moe_config guided_decoding_backend backend device device_map gpus_per_node
    max_batch_size max_batch_total_tokens max_logprobs enable_attention_dp peft_cache_config
    free_gpu_memory_fraction enable_block_reuse enable_partial_reuse onboard_blocks max_tokens
    tokens_per_block host_cache_size max_parallel_loading_workers otlp_traces_endpoint
    max_num_batched_tokens max_num_tokens cpu_offload_gb enable_expert_parallel data_parallel_size
    moe_tensor_parallel_size moe_expert_parallel_size use_cuda_graph cuda_graph_config
    cudagraph_capture_sizes max_cudagraph_capture_size enable_overlap_scheduler
    disable_overlap_scheduler disable_log_stats enable_log_requests print_iter_log
    enable_iter_perf_stats return_perf_metrics""".split()
)
