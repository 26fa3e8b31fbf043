import tensorrt_llm


def release():
    """Read the version each time, so that a test can set `tensorrt_llm.__version__`."""
    major, minor, rest = tensorrt_llm.__version__.split(".")[:3]
    if (major, minor) == ("1", "3") and "rc" in rest and int(rest.partition("rc")[2]) < 26:
        return (1, 2)
    return (int(major), int(minor))
