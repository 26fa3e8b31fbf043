"""Finds the hooks and formatters in a model.py, and applies them around the dialects."""
