"""vLLM, through AsyncLLM and the other names that stay put between its releases."""
