scrape_configs:
  # Each gateway serves the metrics of every worker.
  - job_name: omnistage
    scrape_interval: 2s
    authorization: {credentials_file: /api-key}
    dns_sd_configs: [{names: [gateway], type: A, port: 8000, refresh_interval: 5s}]
