# The services of docker-compose.yml, for `docker stack deploy`. See docs/deployment.md.
version: "3.8"

x-part: &part
  image: ${OMNISTAGE_IMAGE:?name an image that every node can pull}
  init: true
  cap_drop: [ALL]
  stop_grace_period: 40s
  configs: [{source: pipeline, target: /pipeline.toml}]

x-worker: &worker
  <<: *part
  entrypoint: omnistage worker --config=/pipeline.toml --secret-file=/run/secrets/omnistage-secret
    --join=tasks.gateway:7000 --ready-file=/tmp/ready --stage
  secrets: [omnistage-secret]
  volumes: ["models:/models"]
  deploy:
    # Workers dial each other by address, so they need no load balancer.
    endpoint_mode: dnsrr
    update_config: {order: start-first}

services:
  gateway:
    <<: *part
    command: gateway --config=/pipeline.toml --secret-file=/run/secrets/omnistage-secret --listen=0.0.0.0:7000
      --host=0.0.0.0 --api-key-file=/run/secrets/omnistage-api-key
    secrets: [omnistage-secret, omnistage-api-key]
    # A swarm publishes on every interface of every node, so the key is not optional.
    ports: ["${OMNISTAGE_PORT:-8000}:8000"]

  encoder: {<<: *worker, command: encoder}
  thinker: {<<: *worker, command: thinker}
  talker: {<<: *worker, command: talker}
  decoder: {<<: *worker, command: decoder}
  materializer: {<<: *worker, command: materializer}

networks:
  # The links do not encrypt themselves.
  default: {driver: overlay, driver_opts: {encrypted: "true"}}
volumes:
  models:
configs:
  pipeline: {file: ../configs/voice.toml}
secrets:
  omnistage-secret: {external: true}
  omnistage-api-key: {external: true}
