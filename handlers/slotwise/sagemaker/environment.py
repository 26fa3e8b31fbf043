"""The variables that DJL needs on an endpoint. docker/lmi.Dockerfile sets the same."""

from slotwise.settings.traps import ENTRY_POINT

# Setting JAVA_OPTS replaces the image's own value, so that is repeated first.
_IMAGE_JAVA_OPTS = "-Xmx1g -Xms1g -XX:+ExitOnOutOfMemoryError -Dai.djl.util.cuda.fork=true"

VARIABLES = {
    "OPTION_ENTRYPOINT": ENTRY_POINT,
    # Each open response holds a thread of this pool, and /ping waits behind them.
    "JAVA_OPTS": f"{_IMAGE_JAVA_OPTS} -Djava.util.concurrent.ForkJoinPool.common.parallelism=1024",
    # At its default of 0, one restart of the worker marks the model failed for good.
    "SERVING_RETRY_THRESHOLD": "10",
    # It also caps a whole reply, which sends nothing until it is complete.
    "SERVING_CHUNKED_READ_TIMEOUT": "480",
    "OPT_OUT_TRACKING": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
