# docs/guide/kubernetes.md explains these, and values/ has ready files.

# cluster: gateways in front of workers, so that streams survive the loss of a worker.
# serve: each pod of a pool is a whole `baton serve`, for a proxy that chooses among the pods itself.
mode: cluster

# What the names of all objects start with. It cannot change after the install.
fullnameOverride: ""
# For every object and pod.
commonLabels: {}

# No image is published: build both from the Dockerfile and push them to a registry of yours.
image:
  repository: baton
  # Default: the chart's appVersion.
  tag: ""
  # For workers with a GPU. Default: the tag, followed by -cuda.
  cudaTag: ""
  # sha256:..., in place of the tag. Workers with a GPU use it too, unless cudaTag or cudaDigest is set.
  digest: ""
  cudaDigest: ""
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
  # false: use one that exists.
  create: true
  # Default: that of the Service, or `default` if none is created.
  name: ""
  annotations: {}

# For every pod, and for every container. null removes a field.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# These two lead to the HTTP port. Their paths leave out /metrics, which needs no key.
ingress:
  enabled: false
  className: ""
  annotations: {}
  # Empty: any.
  hosts: []
  paths: [/v1, /v2, /tokenize, /detokenize]
  # As in an Ingress, such as [{hosts: [llm.example.com], secretName: llm-tls}].
  tls: []
httpRoute:
  enabled: false
  annotations: {}
  # Such as [{name: my-gateway, namespace: network}].
  parentRefs: []
  hostnames: []
  paths: [/v1, /v2, /tokenize, /detokenize]
  # For a whole answer. 0s is no limit; empty leaves it to the proxy.
  timeout: 0s

# Of the Gateway API Inference Extension. It needs `mode: serve`, and httpRoute then leads to it.
inferencePool:
  enabled: false
  # The Service of an endpoint picker, which you install.
  endpointPicker:
    # Default: the name of Baton's Service, followed by -epp.
    name: ""
    port: 9002
    failureMode: FailOpen

# For pools with `scaler: keda`.
keda:
  # A Prometheus that scrapes this release, such as http://prometheus-operated.monitoring:9090.
  prometheusUrl: ""
  # How often KEDA asks whether a pool at zero is wanted.
  pollingSeconds: 2
  # For each trigger, such as {authModes: bearer} and {name: my-trigger-authentication}.
  triggerMetadata: {}
  authenticationRef: {}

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
  # Where a pool scales to zero, how long a request waits for its model's first worker.
  scaleFromZeroSeconds: 300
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
  volumes: []
  volumeMounts: []
  # `worker` and `etcd` have the rest too.
  podLabels: {}
  podAnnotations: {}
  # These two change what they name of the contexts above.
  podSecurityContext: {}
  securityContext: {}
  # They get securityContext too, under their own.
  initContainers: []
  schedulerName: ""
  priorityClassName: ""
  # One without a labelSelector counts these pods alone.
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Independent workers, by name. Each entry overrides what it names of `worker`.
# With no pool and no group there is one pool, called default.
pools: {}

# Groups of ranks in lockstep, by name, and likewise. `replicas` counts whole groups.
groups: {}

worker:
  # A name on the Hugging Face Hub, or a folder from `volumes`. Empty in a pool that has only a
  # --model-repository.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # What requests call it: a name, or a list of which responses use the first. Default: `model`.
  servedModelName: ""
  # In place of those of `image`: repository, tag, digest or pullPolicy. This tag gets no -cuda.
  image: {}
  # A Secret whose `token` is HF_TOKEN.
  hfTokenSecret: ""
  role: both
  replicas: 1
  # Whether each pod gets GPUs, and the CUDA image.
  gpu: false
  # How many it gets, and splits the model over. A --tensor-parallel-size in args or env wins.
  tensorParallelSize: 1
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # LoRA adapters.
  lora:
    enabled: false
    # By name, each a name on the Hugging Face Hub or a folder from `volumes`.
    modules: {}
    # The most adapters in one step. 0: the default of --max-loras.
    maxLoras: 0
    maxRank: 16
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
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  initContainers: []
  schedulerName: ""
  priorityClassName: ""
  topologySpreadConstraints: []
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
    # hpa needs a metrics adapter. keda needs keda.prometheusUrl, and allows a minReplicas of 0.
    scaler: hpa
    minReplicas: 1
    maxReplicas: 4
    # Targets for each worker; 0 leaves one out. auto is three quarters of --max-num-seqs.
    runningRequests: auto
    kvCacheUsage: 0.7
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
  # For the volumes' claims. They cannot change after the install.
  storageLabels: {}
  # Keep the gateways' --session-budget (512 MiB) well below it.
  quotaMiB: 2048
  # How much history is kept.
  compaction: 5m
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  initContainers: []
  schedulerName: ""
  priorityClassName: ""
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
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
