#!/bin/bash
# Runs LMI's own entry point, which neither passes signals on nor reads SAGEMAKER_BIND_TO_PORT.
address="http://${SLOTWISE_BIND_HOST:-0.0.0.0}:${SAGEMAKER_BIND_TO_PORT:-8080}"
export SERVING_INFERENCE_ADDRESS=${SERVING_INFERENCE_ADDRESS:-$address}
export SERVING_MANAGEMENT_ADDRESS=${SERVING_MANAGEMENT_ADDRESS:-$address}
[ "$1" = serve ] || exec /usr/local/bin/dockerd-entrypoint.sh "$@"

set -m # a process group of its own, so that a signal reaches the JVM and its workers
/usr/local/bin/dockerd-entrypoint.sh "$@" &
group=$!
stop() {
  kill -TERM -- "-$group" 2>/dev/null
  for _ in $(seq 100); do
    kill -0 -- "-$group" 2>/dev/null || break
    sleep 0.2
  done
  exit 0
}
trap stop TERM INT
wait "$group"
