# A mixture-of-experts model whose experts are shared out over two ranks, with one GPU each.
etcd:
  members: 3

worker:
  model: Qwen/Qwen3-30B-A3B
  gpu: true
  sharedMemory: 4Gi
  resources:
    requests: {cpu: "4", memory: 64Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

groups:
  experts:
    ranks: 2
    expertParallel: true
