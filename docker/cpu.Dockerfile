# The native host with the torch engine. Build it from the repository's root.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
# Name an index of CPU-only torch wheels here to leave out several gigabytes of CUDA libraries.
ARG TORCH_INDEX=
RUN python3 -m venv /opt/slotwise
COPY pyproject.toml setup.py README.md /src/
COPY handlers /src/handlers
RUN if [ -n "$TORCH_INDEX" ]; then \
      /opt/slotwise/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch; \
    fi \
 && /opt/slotwise/bin/pip install --no-cache-dir '/src[torch]'

FROM ${BASE_IMAGE}
COPY --from=build /opt/slotwise /opt/slotwise
COPY docker/serve-native.sh /usr/local/bin/slotwise-entrypoint
ENV PATH=/opt/slotwise/bin:$PATH \
    HF_HOME=/tmp/huggingface \
    OPT_OUT_TRACKING=true \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/slotwise-entrypoint"]
CMD ["serve"]
