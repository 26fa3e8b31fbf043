"""The types and interfaces through which dialects, the service and engines talk."""
