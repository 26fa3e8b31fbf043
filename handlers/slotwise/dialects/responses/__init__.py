"""OpenAI's Responses, without its stored state."""
