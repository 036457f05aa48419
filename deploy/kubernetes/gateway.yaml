apiVersion: apps/v1
kind: Deployment
metadata: {name: omnistage-gateway}
spec:
  replicas: 2
  selector: {matchLabels: &labels {app: omnistage, role: gateway}}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: omnistage
          args:
            - gateway
            - --host=0.0.0.0
            - --listen=0.0.0.0:7000
            - --secret-file=/run/omnistage/secret
            - --api-key-file=/run/omnistage/api-key
          ports: [{name: http, containerPort: 8000}, {name: links, containerPort: 7000}]
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          # The service stops sending requests before the gateway starts to refuse them.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources: {requests: {cpu: 250m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: secret, mountPath: /run/omnistage}, {name: tmp, mountPath: /tmp}]
      volumes: [{name: secret, secret: {secretName: omnistage, defaultMode: 0440}}, {name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: omnistage, labels: {app: omnistage}}
spec:
  selector: {app: omnistage, role: gateway}
  ports: [{name: http, port: 8000}]
  # A video job or a trace is known only to the gateway that took its request.
  sessionAffinity: ClientIP
---
# Workers join every address of this name. A gateway is not ready until they have, so it must be listed before that.
apiVersion: v1
kind: Service
metadata: {name: omnistage-gateways}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: omnistage, role: gateway}
  ports: [{name: links, port: 7000}]
