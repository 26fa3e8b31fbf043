"""What `replay` and `batch` share: reading JSON Lines, and sending many requests."""
