# Prometheus, Jaeger and Grafana, beside any pipeline. None of them has a login, so their ports stay on loopback.
x-tool: &tool
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gateway:
    environment: ["OTEL_EXPORTER_OTLP_ENDPOINT=http://jaeger:4318"]

  prometheus:
    <<: *tool
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    configs: [api-key]
    volumes: ["./deploy/observability/prometheus.yml:/etc/prometheus/prometheus.yml:ro"]

  jaeger:
    <<: *tool
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:${JAEGER_PORT:-16686}:16686"]

  grafana:
    <<: *tool
    image: grafana/grafana:12.1.1
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      # Visitors may look, and there is no account to guess the password of.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/omnistage.json
    volumes:
      - ./deploy/observability/datasources.yml:/etc/grafana/provisioning/datasources/omnistage.yml:ro
      - ./deploy/observability/dashboards.yml:/etc/grafana/provisioning/dashboards/omnistage.yml:ro
      - ./deploy/observability/dashboard.json:/dashboards/omnistage.json:ro

configs:
  api-key:
    content: ${OMNISTAGE_API_KEY:-none}
