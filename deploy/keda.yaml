# Scales one model's engines on its demand, down to zero. See docs/maintenance.md.
# The gateway's config file must name the model, with a `wait_secs` that covers an engine's start.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen
spec:
  scaleTargetRef:
    # The engines' Deployment.
    name: qwen
  minReplicaCount: 0
  maxReplicaCount: 8
  # The first request waits for a scrape, then for this interval, and then for the engine to start.
  pollingInterval: 5
  cooldownPeriod: 600
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        # The peak, so that a request between two polls is not missed.
        query: sum(max_over_time(pointsman_model_active_requests{model="Qwen/Qwen3-8B"}[1m]))
        # Requests for each engine.
        threshold: "32"
    # Keeps one engine for requests that are too short for any scrape to see, or that a fallback has served.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: clamp_max(sum(increase(pointsman_model_requests_total{model="Qwen/Qwen3-8B"}[2m])), 1)
        threshold: "1"
