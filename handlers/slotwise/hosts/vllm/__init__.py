"""vLLM's own server as the host, with Slotwise as its plugin."""
