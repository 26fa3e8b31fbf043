"""Conversations on their way to a prompt, and replies on their way to reasoning, text and calls."""
