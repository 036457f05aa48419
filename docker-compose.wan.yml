# Wan on one GPU.
x-pipeline: &pipeline
  volumes: ["./configs/wan.toml:/pipeline.toml:ro"]

services:
  gateway: *pipeline
  diffusion:
    <<: *pipeline
    extends: {file: docker-compose.yml, service: encoder}
    command: encoder diffusion decoder --device=cuda
    gpus: [{device_ids: ["${DIFFUSION_GPU:-0}"]}]
  materializer: *pipeline
  encoder: !reset
  thinker: !reset
  talker: !reset
  decoder: !reset
