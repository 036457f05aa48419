# Each stage gets a replica for every 8 requests that run or wait in it, which is half of what a talker admits.
# The cluster's metrics adapter must serve omnistage_stage_load: see docs/deployment.md.
apiVersion: v1
kind: List
items:
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: omnistage-encoder}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: omnistage-encoder}
      maxReplicas: 8
      metrics:
        - type: External
          external:
            metric: {name: omnistage_stage_load, selector: {matchLabels: {stage: encoder}}}
            target: &target {type: AverageValue, averageValue: "8"}
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: omnistage-thinker}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: omnistage-thinker}
      maxReplicas: 8
      metrics:
        - type: External
          external:
            metric: {name: omnistage_stage_load, selector: {matchLabels: {stage: thinker}}}
            target: *target
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: omnistage-talker}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: omnistage-talker}
      maxReplicas: 8
      metrics:
        - type: External
          external:
            metric: {name: omnistage_stage_load, selector: {matchLabels: {stage: talker}}}
            target: *target
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: omnistage-decoder}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: omnistage-decoder}
      maxReplicas: 8
      metrics:
        - type: External
          external:
            metric: {name: omnistage_stage_load, selector: {matchLabels: {stage: decoder}}}
            target: *target
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: omnistage-materializer}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: omnistage-materializer}
      maxReplicas: 8
      metrics:
        - type: External
          external:
            metric: {name: omnistage_stage_load, selector: {matchLabels: {stage: materializer}}}
            target: *target
