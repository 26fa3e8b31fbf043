# Slotwise on a DJL image with TensorRT-LLM 1.0 to 1.3, named in BASE_IMAGE.
# AWS lists no such image, so the base is one that you build. See docs/reference/trtllm.md.
# OPTION_BACKEND keeps DJL from compiling an engine and starting one handler a GPU under MPI.
ARG BASE_IMAGE

FROM ${BASE_IMAGE} AS build
COPY pyproject.toml setup.py README.md /src/
COPY handlers /src/handlers
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src

FROM ${BASE_IMAGE}
COPY --from=build /wheel /tmp/wheel
COPY docker/add-wheel.sh /tmp/wheel/
RUN /tmp/wheel/add-wheel.sh && rm -r /tmp/wheel
COPY docker/serve-djl.sh /usr/local/bin/slotwise-entrypoint
# docs/reference/deploy.md gives the reason for each of DJL's settings.
ENV OPTION_ENTRYPOINT=slotwise.handler \
    OPTION_LLM_ENGINE=trtllm \
    OPTION_BACKEND=pytorch \
    SAGEMAKER_MODEL_SERVER_VMARGS=-Djava.util.concurrent.ForkJoinPool.common.parallelism=4096 \
    SAGEMAKER_HEALTH_CHECK_OVERRIDE=true \
    SERVING_RETRY_THRESHOLD=10 \
    SERVING_CHUNKED_READ_TIMEOUT=480 \
    OPT_OUT_TRACKING=true \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
ENTRYPOINT ["/usr/local/bin/slotwise-entrypoint"]
CMD ["serve"]
