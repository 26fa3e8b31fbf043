"""TensorRT-LLM 1.0 to 1.2, through its LLM class. This engine has not yet run on a GPU."""
