"""GPT-OSS's chat format, Harmony."""
