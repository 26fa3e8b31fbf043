"""Whose turn it is: for threads, for bytes, for a place in the queue and for the engine."""
