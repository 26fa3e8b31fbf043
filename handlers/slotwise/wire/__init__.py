"""Bytes on the wire, whatever their schema: bodies, tensors, framing and headers."""
