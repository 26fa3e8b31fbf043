"""The embedded engine: a rolling batch over a transformers model, on CPU or CUDA."""
