"""The variables that each image needs on an endpoint. The Dockerfiles set the same."""

from collections.abc import Mapping

from slotwise.settings import images
from slotwise.settings.traps import ENTRY_POINT

# DJL's start script adds these to JAVA_OPTS, so the image's and the user's own stay as they are.
JAVA_ARGUMENTS = "SAGEMAKER_MODEL_SERVER_VMARGS"
POOL_PROPERTY = "-Djava.util.concurrent.ForkJoinPool.common.parallelism"
READ_TIMEOUT = "SERVING_CHUNKED_READ_TIMEOUT"
LONGEST_STREAM, LONGEST_ASYNC_CALL = 480, 3600  # seconds, after which SageMaker gives up

_NO_CALLS_HOME = {
    "OPT_OUT_TRACKING": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_FOR_DJL = {
    "OPTION_ENTRYPOINT": ENTRY_POINT,
    # Each open response holds a thread of this pool, and /ping waits behind them. So it has more
    # threads than option.max_pending_requests allows requests by default.
    JAVA_ARGUMENTS: f"{POOL_PROPERTY}=4096",
    # At its default of 0, one restart of the worker marks the model failed for good.
    "SERVING_RETRY_THRESHOLD": "10",
    # Without it, /ping stays healthy when Java's thread for the worker has died.
    "SAGEMAKER_HEALTH_CHECK_OVERRIDE": "true",
    # It also caps a whole reply, which sends nothing until it is complete.
    READ_TIMEOUT: str(LONGEST_STREAM),
}
VARIABLES = {**_FOR_DJL, **_NO_CALLS_HOME}


def _with_item(listed: str, item: str, separator: str) -> str:
    items = [one for one in listed.split(separator) if one]
    return separator.join(items if item in items else [*items, item])


def for_vllm(given: Mapping[str, str], has_data: bool) -> dict[str, str]:
    """Add Slotwise to the operator's own plugins and path, and drop what was set for DJL."""
    kept = {name: value for name, value in given.items() if _FOR_DJL.get(name) != value}
    ours = {images.PLUGINS: _with_item(given.get(images.PLUGINS, ""), images.PLUGIN, ",")}
    if has_data:
        ours["PYTHONPATH"] = _with_item(given.get("PYTHONPATH", ""), images.MOUNT, ":")
    return {**_NO_CALLS_HOME, **kept, **ours}


def for_lmi(kept: Mapping[str, str], asked: Mapping[str, str], is_async: bool) -> dict[str, str]:
    """`kept` are the variables that the endpoint has, and `asked` those that are to change."""
    if images.names_plugin(kept):  # it is leaving the vLLM image
        ours = {images.PLUGINS: images.PLUGIN, "PYTHONPATH": images.MOUNT}
        kept = {name: value for name, value in kept.items() if ours.get(name) != value}
    variables = {**VARIABLES, **kept, "OPTION_ENTRYPOINT": ENTRY_POINT, **asked}
    if is_async and variables[READ_TIMEOUT] == VARIABLES[READ_TIMEOUT]:
        variables[READ_TIMEOUT] = asked.get(READ_TIMEOUT, str(LONGEST_ASYNC_CALL))
    if variables[JAVA_ARGUMENTS] and POOL_PROPERTY not in variables[JAVA_ARGUMENTS]:
        variables[JAVA_ARGUMENTS] += f" {VARIABLES[JAVA_ARGUMENTS]}"
    return variables
