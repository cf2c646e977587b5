# Long prompts are read by prefill workers, which hand their KV pages to generation workers.
etcd:
  members: 3

gateway:
  args: [--remote-prefill-min-tokens=1024]

worker:
  model: Qwen/Qwen3-8B
  gpu: true
  maxSurge: 0
  maxUnavailable: 1
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  prefill:
    role: prefill
    replicas: 1
  generation:
    role: generation
    replicas: 2
