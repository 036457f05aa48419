# The voice pipeline. It needs the secret `omnistage`: see docs/deployment.md.
resources: [gateway.yaml, workers.yaml, autoscaling.yaml, network-policy.yaml]
images:
  - {name: omnistage, newName: omnistage, newTag: latest}
