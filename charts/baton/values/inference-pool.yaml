# Whole servers with one GPU each, behind a Gateway API proxy whose endpoint picker chooses among them.
mode: serve

inferencePool:
  enabled: true

httpRoute:
  enabled: true
  parentRefs: [{name: inference-gateway}]

worker:
  model: Qwen/Qwen3-8B
  gpu: true
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  gpu:
    replicas: 2
    maxSurge: 0
    maxUnavailable: 1
