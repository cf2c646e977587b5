# A small model on two CPU workers: enough to watch a stream survive the loss of one.
gateway:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}

worker:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  cpu:
    replicas: 2
    args: [--threads=2, --kv-cache-tokens=16K]
    resources:
      requests: {cpu: 500m, memory: 1536Mi}
      limits: {memory: 2Gi}
