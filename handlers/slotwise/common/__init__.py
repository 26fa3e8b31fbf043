"""What every other folder may use: errors, logs, value checks, limits and tensors."""
