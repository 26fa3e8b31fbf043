"""What every host, dialect and engine shares: types, admission, text, adapters, the service."""
