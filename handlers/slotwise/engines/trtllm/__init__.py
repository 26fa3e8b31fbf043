"""TensorRT-LLM 1.0 to 1.3, through its LLM class. It has only run against a test double."""
