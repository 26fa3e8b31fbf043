"""The way in: who the caller is, and what it asks for."""
