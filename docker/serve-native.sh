#!/bin/sh
# SageMaker runs the image with the argument `serve`. exec lets its signals reach the server.
if [ "$1" = serve ]; then
  shift
  exec slotwise serve /opt/ml/model --host "${SLOTWISE_BIND_HOST:-0.0.0.0}" "$@"
fi
exec "$@"
