"""Sends a file of requests, and keeps the answers in a file from which the job can resume."""
