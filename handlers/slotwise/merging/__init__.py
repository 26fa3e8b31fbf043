"""Merges an adapter that is not plain LoRA into its base, so that an engine can serve it."""
