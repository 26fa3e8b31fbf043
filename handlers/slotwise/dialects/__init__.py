"""Wire formats: bytes to a call, and tokens to bytes. Nothing here does any I/O."""
