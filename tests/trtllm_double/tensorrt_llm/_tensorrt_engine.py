from tensorrt_llm import llmapi


class LLM(llmapi.LLM):
    _OWN = frozenset(
        {"build_config", "batching_type", "normalize_log_probs", "enable_prompt_adapter"}
    )
    _TENSORRT = True
