# The voice pipeline on the CPU: a gateway, and a container for each stage. See docs/deployment.md.
x-container: &container
  image: ${OMNISTAGE_IMAGE:-omnistage}
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-part: &part
  <<: *container
  depends_on:
    secret: {condition: service_completed_successfully}
  restart: unless-stopped
  # Longer than the pipeline's drain_seconds.
  stop_grace_period: 40s
  volumes:
    - ./configs/voice.toml:/pipeline.toml:ro
    - secret:/run/omnistage:ro
    - models:/models

x-worker: &worker
  <<: *part
  # A worker's `command` names its stages.
  entrypoint: omnistage worker --config=/pipeline.toml --secret-file=/run/omnistage/secret --join=gateway:7000
    --ready-file=/tmp/ready --stage
  environment: [HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE, OMNISTAGE_LOG]

services:
  # Makes the links' secret, once. It alone builds the image, which all the services share.
  secret:
    <<: *container
    build: .
    network_mode: none
    entrypoint: [sh, -c, "cd /run/omnistage; umask 077; test -s secret || head -c 32 /dev/urandom | base64 >secret"]
    volumes: ["secret:/run/omnistage"]

  gateway:
    <<: *part
    # Set OMNISTAGE_HOST rather than edit this: the gateway does without an API key only while that is 127.0.0.1.
    ports: ["${OMNISTAGE_HOST:-127.0.0.1}:${OMNISTAGE_PORT:-8000}:8000"]
    entrypoint: [sh, -c, '[ "$$PUBLISHED_ON" != 127.0.0.1 ] || export OMNISTAGE_NO_API_KEY=1; exec "$$@"', sh]
    command: omnistage gateway --config=/pipeline.toml --secret-file=/run/omnistage/secret --listen=0.0.0.0:7000
      --host=0.0.0.0
    environment:
      - PUBLISHED_ON=${OMNISTAGE_HOST:-127.0.0.1}
      - OMNISTAGE_API_KEY
      - OMNISTAGE_NO_API_KEY
      - OMNISTAGE_ALLOW_ORIGIN
      - OMNISTAGE_LOG
      - OTEL_EXPORTER_OTLP_ENDPOINT

  encoder: {<<: *worker, command: encoder}
  thinker: {<<: *worker, command: thinker}
  talker: {<<: *worker, command: talker}
  decoder: {<<: *worker, command: decoder}
  materializer: {<<: *worker, command: materializer}

volumes:
  models:
  secret:
