#!/usr/bin/env bash
# Builds an image, starts it as SageMaker would, and checks /ping, a streamed reply and SIGTERM.
#
#   docker/smoke.sh cpu|lmi|trtllm MODEL_DIR
#
# BASE_IMAGE and TORCH_INDEX are passed to the build. TOOL is docker or buildah, PORT is 18080,
# RUN_FLAGS goes to the run (such as --gpus=all), and IMAGE names an image that is already built.
set -euo pipefail
if [ $# != 2 ] || [ ! -d "$2" ]; then
  sed -n '2,7s/^# \?//p' "$0" >&2
  exit 2
fi
model_dir=$(cd "$2" && pwd)
cd "$(dirname "$0")/.."
tool=${TOOL:-$(docker info >/dev/null 2>&1 && echo docker || echo buildah)}
port=${PORT:-18080}
image=${IMAGE:-slotwise-$1}
name=slotwise-smoke-$$
url=http://127.0.0.1:$port
read -ra flags <<<"${RUN_FLAGS:-} -v $model_dir:/opt/ml/model:ro -e SAGEMAKER_BIND_TO_PORT=$port"

if [ -z "${IMAGE:-}" ]; then
  "$tool" build -f "docker/$1.Dockerfile" -t "$image" \
    ${BASE_IMAGE:+--build-arg "BASE_IMAGE=$BASE_IMAGE"} \
    ${TORCH_INDEX:+--build-arg "TORCH_INDEX=$TORCH_INDEX"} .
fi

if [ "$tool" = docker ]; then
  trap 'docker rm -f "$name" >/dev/null 2>&1' EXIT
  docker run --name "$name" -p "127.0.0.1:$port:$port" "${flags[@]}" "$image" serve &
  terminate() { docker kill --signal TERM "$name" >/dev/null; }
else
  # buildah runs no entry point by itself, and its container shares this machine's network.
  buildah from --name "$name" "$image" >/dev/null
  signals=$(mktemp -d)
  terminate() { [ ! -s "$signals/pid" ] || kill -TERM "$(cat "$signals/pid")"; }
  trap 'terminate 2>/dev/null || true; wait; buildah rm "$name" >/dev/null; rm -r "$signals"' EXIT
  buildah run --network host --pid host -v "$signals:/run/smoke" -e SLOTWISE_BIND_HOST=127.0.0.1 \
    "${flags[@]}" "$name" -- \
    sh -c 'echo $$ >/run/smoke/pid; exec /usr/local/bin/slotwise-entrypoint serve' &
fi
container=$!

for _ in $(seq 480); do # SageMaker allows eight minutes
  curl -fsS --max-time 2 -o /dev/null "$url/ping" 2>/dev/null && break
  kill -0 "$container" 2>/dev/null || { echo "smoke: the container exited" >&2; exit 1; }
  sleep 1
done
curl -fsS --max-time 2 -o /dev/null "$url/ping"
echo "smoke: /ping answers"

reply=$(curl -fsS --max-time 120 "$url/invocations" -H 'Content-Type: application/json' \
  -d '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 4, "min_tokens": 4}, "stream": true}')
echo "$reply"
[ "$(grep -c '"token"' <<<"$reply")" = 4 ] || { echo "smoke: expected four records" >&2; exit 1; }
echo "smoke: the reply streams"

terminate
for _ in $(seq 30); do
  kill -0 "$container" 2>/dev/null || break
  sleep 1
done
if kill -0 "$container" 2>/dev/null || curl -s --max-time 2 -o /dev/null "$url/ping"; then
  echo "smoke: still running 30 seconds after SIGTERM" >&2
  exit 1
fi
[ "$tool" = docker ] || : >"$signals/pid"
echo "smoke: SIGTERM stops it"
