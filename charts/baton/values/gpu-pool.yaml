# Independent workers with one GPU each. Without a metrics adapter the pool stays at minReplicas.
etcd:
  members: 3

worker:
  model: Qwen/Qwen3-8B
  gpu: true
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  gpu:
    # One worker at a time gives up its GPU to its successor.
    maxSurge: 0
    maxUnavailable: 1
    autoscaling:
      enabled: true
      minReplicas: 2
      maxReplicas: 8
