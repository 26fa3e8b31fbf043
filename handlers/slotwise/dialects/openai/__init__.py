"""OpenAI's chat and completions, with vLLM's extra fields."""
