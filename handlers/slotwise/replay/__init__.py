"""Sends recorded requests again, and compares the replies."""
