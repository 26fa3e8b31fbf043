"""Turns a job into checked sequences. Nothing reaches an engine any other way."""
