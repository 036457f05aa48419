apiVersion: 1
providers:
  - {name: omnistage, type: file, options: {path: /dashboards}}
