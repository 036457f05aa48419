# The links carry their secret in clear, so only the deployment's own pods may open one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: omnistage-links}
spec:
  podSelector: {matchLabels: {app: omnistage}}
  ingress: [{from: [{podSelector: {matchLabels: {app: omnistage}}}]}]
---
# The API is guarded by its key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: omnistage-api}
spec:
  podSelector: {matchLabels: {app: omnistage, role: gateway}}
  ingress: [{ports: [{port: http}]}]
