"""Ways to carry bytes between a caller and the service."""
