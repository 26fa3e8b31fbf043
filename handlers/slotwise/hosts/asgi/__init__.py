"""The native host: the same model directory and the same bytes, with no JVM."""
