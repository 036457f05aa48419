# The workers differ only in their `stage` label. The autoscalers own the number of replicas.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: omnistage-encoder}
    spec:
      selector: {matchLabels: &encoder {app: omnistage, role: worker, stage: encoder}}
      template:
        metadata: {labels: *encoder}
        spec: &pod
          automountServiceAccountToken: false
          enableServiceLinks: false
          terminationGracePeriodSeconds: 40
          securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: worker
              image: omnistage
              args:
                - worker
                - --stage=$(STAGE)
                - --join=omnistage-gateways:7000
                - --secret-file=/run/omnistage/secret
                - --ready-file=/tmp/ready
              env: [{name: STAGE, valueFrom: {fieldRef: {fieldPath: "metadata.labels['stage']"}}}]
              # Two hours, for a large model's first download.
              startupProbe:
                exec: &warm {command: [sh, -c, "find /tmp/ready -newermt '10 seconds ago' | grep -q ."]}
                periodSeconds: 2
                failureThreshold: 3600
              readinessProbe: {exec: *warm, timeoutSeconds: 5}
              livenessProbe: {exec: *warm, timeoutSeconds: 5}
              # The CPU limit sizes the worker's thread pool.
              resources: {requests: {cpu: 500m, memory: 1Gi}, limits: {cpu: 2}}
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: secret, mountPath: /run/omnistage}
                - {name: models, mountPath: /models}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: secret, secret: {secretName: omnistage, defaultMode: 0440, items: [{key: secret, path: secret}]}}
            - {name: models, emptyDir: {}}
            - {name: tmp, emptyDir: {}}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: omnistage-thinker}
    spec:
      selector: {matchLabels: &thinker {app: omnistage, role: worker, stage: thinker}}
      template: {metadata: {labels: *thinker}, spec: *pod}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: omnistage-talker}
    spec:
      selector: {matchLabels: &talker {app: omnistage, role: worker, stage: talker}}
      template: {metadata: {labels: *talker}, spec: *pod}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: omnistage-decoder}
    spec:
      selector: {matchLabels: &decoder {app: omnistage, role: worker, stage: decoder}}
      template: {metadata: {labels: *decoder}, spec: *pod}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: omnistage-materializer}
    spec:
      selector: {matchLabels: &materializer {app: omnistage, role: worker, stage: materializer}}
      template: {metadata: {labels: *materializer}, spec: *pod}
