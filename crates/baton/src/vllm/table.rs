//! Every flag of `vllm serve` in releases 0.26 and 0.36, some older ones, and what becomes of each.
//!
//! | Entry | The flag |
//! |---|---|
//! | `name` | is a switch, which can always be turned off |
//! | `name=` | takes a value |
//! | `name=...` | takes any number of values |
//! | `name=a\|*b` | is not refused with the value `a`, or with one that ends in `b` |
//! | `name=@other` | is not refused with the value that `other` has |
//! | `name.key` | takes a JSON object, and the entry is about that key |

/// The flags that Baton has under the same name or an alias.
pub const OBEYED: &str =
    "allowed-media-domains allowed-origins api-key chat-template config convert
    data-parallel-rank data-parallel-size default-chat-template-kwargs device-memory-utilization
    disable-custom-all-reduce disable-fastapi-docs download-dir dtype enable-expert-parallel
    enable-lora enable-prefix-caching enforce-eager generation-config gpu-memory-utilization
    grpc-port hf-overrides hf-token host kv-cache-dtype kv-offloading-size language-model-only
    lora-modules max-lora-rank max-loras
    limit-mm-per-prompt log-level max-model-len max-num-batched-tokens max-num-queued-tokens
    max-num-seqs model otlp-traces-endpoint override-generation-config override-pooler-config
    pooler-config port quantization reasoning-parser revision root-path runner served-model-name
    shutdown-timeout speculative-config ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-keyfile
    structured-outputs-config task tensor-parallel-size tool-call-parser
    enable-return-routed-experts logprobs-mode";

pub const SHORT_FORMS: &[(&str, &str)] = &[
    ("-ac", "--attention-config"),
    ("-asc", "--api-server-count"),
    ("-cc", "--compilation-config"),
    ("-dc", "--diffusion-config"),
    ("-dcp", "--decode-context-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-dpa", "--data-parallel-address"),
    ("-dpb", "--data-parallel-backend"),
    ("-dpe", "--data-parallel-external-lb"),
    ("-dph", "--data-parallel-hybrid-lb"),
    ("-dpl", "--data-parallel-size-local"),
    ("-dpm", "--data-parallel-multi-port-external-lb"),
    ("-dpn", "--data-parallel-rank"),
    ("-dpp", "--data-parallel-rpc-port"),
    ("-dpr", "--data-parallel-start-rank"),
    ("-ep", "--enable-expert-parallel"),
    ("-n", "--nnodes"),
    ("-O", "--optimization-level"),
    ("-pcp", "--prefill-context-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-q", "--quantization"),
    ("-r", "--node-rank"),
    ("-sc", "--speculative-config"),
    ("-tp", "--tensor-parallel-size"),
    ("--spec-method", "--speculative-config.method"),
    ("--spec-model", "--speculative-config.model"),
    ("--spec-tokens", "--speculative-config.num_speculative_tokens"),
];

/// Why they change nothing, and the flags.
pub const IGNORED: &[(&str, &str)] = &[
    (
        "only tunes vLLM's kernels and compiler",
        "additional-config= allow-deprecated-quantization attention-backend= attention-config=
        compilation-config= cudagraph-capture-sizes=... disable-cascade-attn
        enable-bf16x3-router-gemm enable-flash-late-interaction enable-flashinfer-autotune
        gdn-prefill-backend= ir-op-priority= kda-decode-backend= kda-prefill-backend= kernel-config=
        linear-backend= mamba-backend= mamba-prefill-backend= mamba-ssu-algorithm=
        max-cudagraph-capture-size= max-seq-len-to-capture= model-impl= moe-backend= monokernel
        optimization-level= performance-mode= replayssm-buffer-len= sparse-indexer-topk-backend=
        use-fp64-gumbel use-replayssm",
    ),
    (
        "only tunes vLLM's scheduler and cache",
        "async-scheduling async-scheduling-depth= block-size= cache-aware-admission-threshold=
        cache-aware-admission-window= disable-hybrid-kv-cache-manager enable-chunked-prefill
        enable-cumem-allocator enable-extensible-kv-cache enable-mamba-shared-prefix-checkpoint
        enable-prefill-hold kv-sharing-fast-prefill long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive mamba-block-size= mamba-cache-mode=
        max-async-kv-loads-per-step= max-long-partial-prefills= max-num-active-seqs=
        max-num-inflight-kv-loads= max-num-partial-prefills= max-num-scheduled-tokens=
        prefill-hold-max-wait= prefill-hold-ttft-weight= prefill-schedule-interval=
        prefix-cache-retention-interval= prefix-match-unit= scheduler-reserve-full-isl
        stream-interval= swa-bounded-replay swap-space= watermark=",
    ),
    (
        "only tunes vLLM's processes",
        "all2all-backend= all2all-timeout-seconds= api-server-count= cp-kv-cache-interleave-size=
        cpu-distributed-timeout-seconds= data-parallel-backend=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port=
        data-parallel-supervisor-port= dbo-decode-token-threshold= dbo-prefill-token-threshold=
        dbo-schedule= dcp-comm-backend= dcp-kv-cache-interleave-size= dcp-q-replicate
        disable-nccl-for-dp-synchronization distributed-executor-backend=
        distributed-timeout-seconds= dp-supervisor-probe-failure-threshold=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-sync-interval=
        enable-batch-sharded-sampling enable-dbo enable-ep-weight-filter enable-eplb
        enable-fault-tolerance enable-hc-sp enable-shm-tensor-arena endpoint-plugin-stop-timeout=
        eplb-config= expert-placement-strategy= fail-on-environ-validation fault-tolerance-config=
        master-addr= master-port= numa-bind numa-bind-cpus=... numa-bind-nodes=...
        pp-microbatch-min-tokens= renderer-num-workers= ubatch-size= watchdog-config=",
    ),
    (
        "only tunes how vLLM reads weights",
        "ignore-patterns=... max-parallel-loading-workers= model-loader-extra-config=
        pt-load-map-location= release-weight-page-cache safetensors-load-strategy=
        safetensors-prefetch-block-size= safetensors-prefetch-num-threads= shuffle-safetensors-files
        use-tqdm-on-load",
    ),
    (
        "only tunes vLLM's drafts, which change no answer here",
        "speculative-config.attention_backend= speculative-config.code_revision=
        speculative-config.disable_padded_drafter_batch speculative-config.draft_sample_method=
        speculative-config.enforce_eager speculative-config.kv_cache_dtype=
        speculative-config.max_model_len= speculative-config.moe_backend=
        speculative-config.use_local_argmax_reduction",
    ),
    ("an admin can always put a model to sleep", "enable-sleep-mode"),
    ("an admin can always send weights over NCCL", "weight-transfer-config="),
    (
        "only tunes a feature that is off",
        "cohere-format= cohere-is-reasoning-model cpu-offload-params=... elastic-ep-max-dp-size=
        enable-lora-embedding-modules enable-nccl-comm-suspend max-lora-cls-labels=
        offload-backend= offload-num-in-group= offload-params=... offload-prefetch-step=
        sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=...",
    ),
    (
        "every adapter stays in host memory in float32, and applies whole or is refused",
        "enable-mixed-moe-lora-format enable-moe-shared-loras fully-sharded-loras lora-dtype=
        lora-split-k-reduction= max-cpu-loras= max-expert-lora-rank=
        specialize-active-lora",
    ),
    (
        "only tunes how vLLM handles media",
        "disable-chunked-mm-input ec-manager-config= encoder-cache-size= interleave-mm-strings
        mm-device-do-normalize mm-encoder-attn-backend= mm-encoder-attn-dtype=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode=
        mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb=
        mm-tensor-ipc= skip-mm-profiling",
    ),
    (
        "--log-level decides what is logged, and prompts never are",
        "aggregate-engine-logging disable-access-log-for-endpoints= disable-log-requests
        disable-log-stats disable-uvicorn-access-log enable-log-deltas enable-log-requests
        enable-logging-iteration-details jit-monitor-mode= jit-monitor-verbose log-config-file=
        log-error-stack logging-config= max-log-len= uvicorn-log-level=",
    ),
    (
        "metrics and traces always have the same contents",
        "collect-detailed-traces=... cudagraph-metrics custom-histogram-buckets=
        enable-layerwise-nvtx-tracing enable-mfu-metrics kv-cache-metrics kv-cache-metrics-sample=
        profiler-config= ray-workers-use-nsight show-hidden-metrics-for-version=",
    ),
    (
        "Baton always does it",
        "enable-auto-tool-choice enable-prompt-tokens-details enable-reasoning
        enable-request-id-headers enable-ssl-refresh",
    ),
    ("/inference/v1/generate is always served", "enable-scale-out tokens-only"),
    ("no code from a model is ever run", "code-revision= trust-remote-code"),
    (
        "recurrent states are kept in float32",
        "enable-mamba-cache-stochastic-rounding mamba-cache-dtype= mamba-cache-philox-rounds=
        mamba-ssm-cache-dtype=",
    ),
    (
        "llguidance enforces constraints",
        "guided-decoding-backend= structured-outputs-config.backend=",
    ),
    ("prefixes are hashed with BLAKE3", "prefix-caching-hash-algo="),
    ("each request has a seed of its own", "seed="),
    ("a tenant's requests go by priority, then by arrival", "scheduling-policy="),
    ("a silent stream gets a comment every 10 s", "sse-keep-alive-interval="),
    ("there is no page of API docs", "enable-offline-docs"),
];

/// What to do instead, and the flags.
pub const REFUSED: &[(&str, &str)] = &[
    (
        "split a model over a host's GPUs with --tensor-parallel-size, or share out its \
         experts with --data-parallel-size and --enable-expert-parallel",
        "decode-context-parallel-size=1 pipeline-parallel-size=1 prefill-context-parallel-size=1",
    ),
    (
        "for a group over several processes, start a `baton worker` for each --data-parallel-rank",
        "data-parallel-address= data-parallel-external-lb data-parallel-hybrid-lb
        data-parallel-multi-port-external-lb data-parallel-size-local=1|@data-parallel-size
        data-parallel-start-rank=0 enable-elastic-ep headless headless-client-handshake-address=
        nnodes=1 node-rank=0",
    ),
    (
        "KV pages move only between Baton's own workers; see --role of `baton worker`",
        "enable-prompt-token-ids kv-events-config= kv-offloading-backend=native kv-transfer-config=",
    ),
    ("choose a GPU with --device cuda:N or CUDA_VISIBLE_DEVICES", "device-ids="),
    (
        "size the pool with --kv-cache-tokens or --gpu-memory-utilization",
        "kv-cache-memory-bytes= num-gpu-blocks-override=",
    ),
    (
        "the weights have to fit on the device",
        "cpu-offload-gb=0|0.0 engram-config= offload-group-size=0",
    ),
    (
        "an adapter applies whole, to the text model only, and only for requests that name it",
        "default-mm-loras= enable-tower-connector-lora lora-target-modules=...",
    ),
    (
        "images come as files or URLs and follow the model's processor, and there is no audio or video",
        "allowed-local-media-path= ec-events-config= ec-transfer-config= enable-mm-embeds
        media-io-kwargs= mm-encoder-only mm-processor-kwargs= mm-tensor-refs-config=
        trust-request-mm-kwargs video-pruning-method= video-pruning-rate=",
    ),
    ("diffusion models are not served", "diffusion-config="),
    (
        "a model is read in the Hugging Face format, from config.json and safetensors",
        "config-format=auto|hf hf-config-path=@model
        load-format=auto|safetensors|hf|fastsafetensors|instanttensor|runai_streamer
        model-share-config=",
    ),
    (
        "the model's own tokenizer.json is used; put the file in its folder",
        "skip-tokenizer-init tokenizer=@model tokenizer-mode=auto|hf|slow
        tokenizer-revision=@revision",
    ),
    (
        "set that key of config.json with --hf-overrides",
        "disable-sliding-window rope-scaling= rope-theta=",
    ),
    (
        "attention is causal, and --dtype, --quantization and --kv-cache-dtype set all precision",
        "attention-config.use_non_causal calculate-kv-scales kv-cache-dtype-skip-layers=...
        override-attention-dtype= quantization-config=",
    ),
    (
        "no Python code is loaded",
        "io-processor-plugin= logits-processors=... model-class-overrides= scheduler-cls=
        worker-cls=auto worker-extension-cls=",
    ),
    (
        "no plugin is loaded, and only Nemotron's are built in; choose a --tool-call-parser or \
         --reasoning-parser that Baton has",
        "reasoning-config=
        reasoning-parser-plugin=*nano_v3_reasoning_parser.py|*super_v3_reasoning_parser.py
        structured-outputs-config.reasoning_parser_plugin=
        tool-parser-plugin=*nemotron_toolcall_parser_no_streaming.py",
    ),
    (
        "prompts come from the server's own template; change it with --chat-template",
        "anthropic-disabled-thinking-effort=auto chat-template-content-format=auto|string
        enable-prompt-embeds exclude-tools-when-tool-choice-none reasoning-effort-map=
        response-role=assistant trust-request-chat-template",
    ),
    (
        "a constraint binds what follows the reasoning; turn reasoning off with \
         --default-chat-template-kwargs",
        "structured-outputs-config.enable_in_reasoning",
    ),
    (
        r#"let schemas say "additionalProperties": false, and tools "strict": true"#,
        "structured-outputs-config.disable_additional_properties tool-strict-level=auto",
    ),
    ("the client runs the tools", "tool-server="),
    (
        "only a request's own options, such as logit_bias, steer its sampling",
        "enable-trace-replay masked-token-ids=... watermark-config=",
    ),
    ("a log-probability has at most 20 alternatives", "max-logprobs=20"),
    (
        "let each request ask with stream_options.include_usage or return_tokens_as_token_ids",
        "enable-force-include-usage return-tokens-as-token-ids",
    ),
    (
        "responses have no such field",
        "aux-output-config= enable-per-request-metrics
        fingerprint-mode=full fingerprint-value= per-request-spec-decode-metrics=none
        return-sampling-mask",
    ),
    (
        "the routes that it adds are not served",
        "checkpoint-prepare-on-startup enable-server-load-tracking
        enable-tokenizer-info-endpoint grpc",
    ),
    ("weights come only as whole tensors over NCCL", "weight-transfer-config.backend=nccl"),
    ("answers are never logged; record them in a proxy", "enable-log-outputs"),
    (
        "limit the queue with --max-queued-tokens, or a key's requests in --api-keys-file",
        "max-num-queued-reqs=",
    ),
    (
        "the limits on a request's size are fixed; set tighter ones in a proxy",
        "h11-max-header-count=256 h11-max-incomplete-event-size=4194304 max-tokenize-tokens=",
    ),
    ("no middleware is run, so its checks would be lost; move them to a proxy", "middleware="),
    ("the cipher suites are those of rustls; for others, end TLS in a proxy", "ssl-ciphers="),
    ("only TCP is served; use --host 127.0.0.1 with --api-key", "uds="),
    ("no cookie is read; let the page send its key in a header", "allow-credentials"),
    (
        "a page of the --allowed-origins may use every method and header",
        r#"allowed-headers=["*"] allowed-methods=["*"]"#,
    ),
];
