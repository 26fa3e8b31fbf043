"""LoRA adapters: which one a request means, whether its files are sound, and where it lives."""
