"""Text to tokens and back. It lives above the engines, so that they all give the same text."""
