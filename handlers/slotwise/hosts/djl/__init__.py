"""Serving inside DJL's Python worker, in each of its three modes."""
