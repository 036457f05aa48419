# Chat and speech on the CPU, and images and video on one GPU.
x-pipeline: &pipeline
  volumes: ["./configs/omni.toml:/pipeline.toml:ro"]

services:
  gateway: *pipeline
  thinker: *pipeline
  talker: *pipeline
  decoder: {<<: *pipeline, command: speech-decoder}
  diffusion:
    <<: *pipeline
    extends: {file: docker-compose.yml, service: encoder}
    command: encoder diffusion video-decoder --device=cuda
    gpus: [{device_ids: ["${DIFFUSION_GPU:-0}"]}]
  materializer: *pipeline
  encoder: !reset
