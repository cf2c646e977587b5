# docs/guide/kubernetes.md explains these, and values/ has ready files.

# No image is published: build both from the Dockerfile and push them to a registry of yours.
image:
  repository: baton
  # Default: the chart's appVersion.
  tag: ""
  # For workers with a GPU. Default: the tag, followed by -cuda.
  cudaTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# "::" in a cluster that has only IPv6.
listenAddress: 0.0.0.0

log:
  # baton::requests=debug gives one line for each request.
  level: info,baton::requests=debug
  format: json

tracing:
  # An OTLP collector, such as http://collector.monitoring:4318. Empty: no traces.
  endpoint: ""
  protocol: http/protobuf
  # The share that is traced of the requests that bring no traceparent.
  sampleRatio: 0.1
  # A Secret whose `headers` is OTEL_EXPORTER_OTLP_HEADERS.
  headersSecret: ""

# Names of Secrets in the release's namespace.
auth:
  # `key`: a key for clients, which `helm test` uses. Empty: the chart makes one and keeps it.
  apiKeySecret: ""
  # `key`: a key that may also drain workers and act on others' requests and sessions. Empty: likewise.
  adminKeySecret: ""
  # `keys.json`: named keys. Gateways follow changes to it without a restart.
  apiKeysSecret: ""
  # `token`, and `other-token` during a rotation. Empty: the chart makes a token and keeps it.
  clusterTokenSecret: ""
  # Serves clients that have no key, as behind a proxy that checks them. Admins still need theirs.
  anonymous: false

tls:
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, good for server and client authentication.
  secret: ""
  # A name in that certificate. Default: the name of the gateways' Service.
  serverName: ""
  # Whether clients need a certificate of `ca.crt` too. Workers always ask for one.
  clientCertificates: false

serviceAccount:
  annotations: {}

gateway:
  replicas: 2
  # More flags, such as [--session-ttl=7d].
  args: []
  env: {}
  envFrom: []
  # How long a stopping gateway takes new requests, while the Service's proxies forget it.
  preStopSeconds: 5
  drainSeconds: 120
  # When clients are told to connect anew, so that new gateways get traffic. 0 never tells them,
  # which suits gRPC clients that do not send a call again after a GOAWAY, such as plain tonic.
  connectionAgeSeconds: 300
  service:
    type: ClusterIP
    httpPort: 8000
    grpcPort: 8001
    annotations: {}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 60
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Independent workers, by name. Each entry overrides what it names of `worker`.
# With no pool and no group there is one pool, called default.
pools: {}

# Groups of ranks in lockstep, by name, and likewise. `replicas` counts whole groups.
groups: {}

worker:
  # A name on the Hugging Face Hub, or a folder from `volumes`.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # What requests call it. Default: `model`.
  servedModelName: ""
  # A Secret whose `token` is HF_TOKEN.
  hfTokenSecret: ""
  role: both
  replicas: 1
  # Whether each pod gets one GPU, and the CUDA image.
  gpu: false
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # More flags, such as [--max-model-len=32K].
  args: []
  env: {}
  envFrom: []
  drainSeconds: 60
  # The source of the volume for downloaded models and compiled kernels, such as
  # {persistentVolumeClaim: {claimName: models}}. Empty: it lasts as long as its pod.
  cacheVolume: {}
  # /dev/shm, for NCCL.
  sharedMemory: 1Gi
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: "1", memory: 2Gi}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

  # For groups only.
  ranks: 2
  expertParallel: true

  # For pools only. A rollout that makes no progress for startSeconds is reported as failed.
  startSeconds: 3600
  # Surging needs a free GPU.
  maxSurge: 1
  maxUnavailable: 0
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # Targets for each worker; 0 leaves one out. Both need a metrics adapter.
    queuedTokens: 8192
    rejectionsPerSecond: 0.1
    # A new worker is slow to start and has an empty cache, so the pool is slow to shrink.
    scaleDownSeconds: 600

etcd:
  # 1 or 3. It cannot change after the install.
  members: 1
  image: quay.io/coreos/etcd:v3.5.21
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, by which etcd and its callers know each other.
  # Empty: the chart makes one and keeps it.
  tlsSecret: ""
  # Whether members call each other without TLS. With three, it cannot change after the install.
  plainPeers: false
  storage: 8Gi
  storageClassName: ""
  # Keep the gateways' --session-budget (512 MiB) well below it.
  quotaMiB: 2048
  # How much history is kept.
  compaction: 5m
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # With endpoints, the chart runs no etcd.
  external:
    endpoints: []
    # A Secret with `ca.crt`.
    caSecret: ""
    # A Secret with `tls.crt` and `tls.key`.
    clientSecret: ""
    # A Secret with `username` and `password`.
    userSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the gateways. Empty: anyone.
  clients: []
  # Those that may read metrics, and so reach the gateways' HTTP port.
  scrapers:
    - namespaceSelector: {}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  rules: false
  interval: 15s
  # By which your Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
