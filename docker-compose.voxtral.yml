# Voxtral TTS on one GPU. Its weights are under CC BY-NC 4.0.
x-pipeline: &pipeline
  volumes: ["./configs/voxtral.toml:/pipeline.toml:ro"]

services:
  gateway: *pipeline
  talker: {<<: *pipeline, command: talker decoder --device=cuda, gpus: [{device_ids: ["${TALKER_GPU:-0}"]}]}
  materializer: *pipeline
  encoder: !reset
  thinker: !reset
  decoder: !reset
