"""The variables that DJL needs on an endpoint. docker/lmi.Dockerfile sets the same."""

from slotwise.settings.traps import ENTRY_POINT

# DJL's start script adds these to JAVA_OPTS, so the image's and the user's own stay as they are.
JAVA_ARGUMENTS = "SAGEMAKER_MODEL_SERVER_VMARGS"
POOL_PROPERTY = "-Djava.util.concurrent.ForkJoinPool.common.parallelism"
READ_TIMEOUT = "SERVING_CHUNKED_READ_TIMEOUT"
LONGEST_STREAM, LONGEST_ASYNC_CALL = 480, 3600  # seconds, after which SageMaker gives up

VARIABLES = {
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
    "OPT_OUT_TRACKING": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
