# MODEL_DIR=/path/to/model docker compose -f docker/compose.yaml up cpu
x-model: &model
  ports: ["127.0.0.1:${PORT:-8080}:8080"]
  volumes: ["${MODEL_DIR:-../properties/cpu}:/opt/ml/model:ro"]
  environment: [HF_TOKEN]
  stop_grace_period: 30s

x-gpus: &gpus
  shm_size: 12gb
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  cpu:
    <<: *model
    build: { context: .., dockerfile: docker/cpu.Dockerfile }
  lmi:
    <<: [*model, *gpus]
    profiles: [gpu]
    build: { context: .., dockerfile: docker/lmi.Dockerfile, args: [BASE_IMAGE] }
  trtllm:
    <<: [*model, *gpus]
    profiles: [gpu]
    build: { context: .., dockerfile: docker/trtllm.Dockerfile, args: [BASE_IMAGE] }
