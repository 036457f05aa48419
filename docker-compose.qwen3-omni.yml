# Qwen3-Omni on four GPUs. The thinker's needs 80 GB.
x-pipeline: &pipeline
  volumes: ["./configs/qwen3-omni-4gpu.toml:/pipeline.toml:ro"]

# A container sees only its own GPU, so --device replaces the pipeline's numbers.
services:
  gateway: *pipeline
  thinker: {<<: *pipeline, command: thinker --device=cuda, gpus: [{device_ids: ["${THINKER_GPU:-0}"]}]}
  talker: {<<: *pipeline, command: talker --device=cuda, gpus: [{device_ids: ["${TALKER_GPU:-1}"]}]}
  decoder: {<<: *pipeline, command: decoder --device=cuda, gpus: [{device_ids: ["${DECODER_GPU:-2}"]}]}
  encoder: {<<: *pipeline, command: encoder --device=cuda, gpus: [{device_ids: ["${ENCODER_GPU:-3}"]}]}
  materializer: *pipeline
