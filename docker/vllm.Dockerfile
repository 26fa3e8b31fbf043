# Slotwise on AWS's vLLM image for SageMaker (vLLM 0.32 or later), named in BASE_IMAGE.
# Build it from the repository's root. It keeps that image's entry point.
ARG BASE_IMAGE

FROM ${BASE_IMAGE} AS build
COPY pyproject.toml setup.py README.md /src/
COPY handlers /src/handlers
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src

FROM ${BASE_IMAGE}
COPY --from=build /wheel /tmp/wheel
COPY docker/add-wheel.sh /tmp/wheel/
RUN /tmp/wheel/add-wheel.sh && rm -r /tmp/wheel
ENV VLLM_PLUGINS=slotwise \
    OPT_OUT_TRACKING=true \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1
