//! Conversions for the link between a gateway and a worker.

use std::time::Duration;

use baton_core::{
    Adapter, AdapterDigest, BatchExecutionDescriptor, BatchMode, CacheGroups, CacheKey, CacheKind,
    FinishReason, InvalidRequest, Logprobs, LogprobsMode, PoolingParams, Request, RequestLimits,
    RoutingShape, SampledToken, SamplingParams, SchedulerConfig, TenantId, TokenId,
};

use prost::bytes::Bytes;

use crate::v1;

/// Both ends of a link must speak the same version.
pub const PROTOCOL_VERSION: u32 = 1;
/// The largest message of the `Worker` service, for both ends to set on their decoders. Tokenizers
/// and the prompts of long contexts exceed gRPC's default of 4 MiB.
pub const MESSAGE_BYTES_MAX: usize = 256 << 20;
/// A worker sends a frame at least this often, whatever its step loop is doing.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// What holds for one attempt at a request; see `LinkRequest`.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub timeout: Option<Duration>,
    pub alone: bool,
    pub traceparent: String,
    pub prefill_worker: String,
}

impl From<v1::gateway_frame::Kind> for v1::GatewayFrame {
    fn from(kind: v1::gateway_frame::Kind) -> Self {
        Self { kind: Some(kind), abandoned: false }
    }
}

impl v1::GatewayFrame {
    pub fn open() -> Self {
        let open = v1::LinkOpen { protocol_version: PROTOCOL_VERSION };
        v1::gateway_frame::Kind::Open(open).into()
    }

    pub fn submit(id: u64, request: Request) -> Self {
        Self::submit_on(id, request, Terms::default())
    }

    pub fn submit_on(
        id: u64,
        request: Request,
        Terms { timeout, alone, traceparent, prefill_worker }: Terms,
    ) -> Self {
        let submit = v1::LinkRequest {
            id,
            token_ids: request.tokens,
            prompt_len: request.prompt_len,
            max_tokens: request.max_tokens,
            min_tokens: request.min_tokens,
            stop_token_ids: request.stop_tokens,
            sampling: Some(request.sampling.into()),
            tenant: request.tenant.0,
            priority: request.priority,
            cache_key: request.cache_key.0.to_vec(),
            prompt_logprobs: request.prompt_logprobs,
            routed_experts_from: request.routed_experts_from,
            timeout_millis: timeout.and_then(|timeout| timeout.as_millis().try_into().ok()),
            alone,
            traceparent,
            prefill_worker,
            images: request.images.into_iter().map(|it| Bytes::from_owner(it.file)).collect(),
            adapter: request.adapter.map(|adapter| adapter.digest.0.to_vec()),
            grammar: request.grammar.as_deref().map(str::to_owned),
            pooling: (request.pooling)
                .map(|it| v1::LinkPoolingParams { second_segment: it.second_segment }),
        };
        v1::gateway_frame::Kind::Submit(submit).into()
    }

    pub fn cancel(id: u64) -> Self {
        v1::gateway_frame::Kind::Cancel(id).into()
    }

    /// Cancels a request whose client has left.
    pub fn abandon(id: u64) -> Self {
        Self { abandoned: true, ..Self::cancel(id) }
    }
}

impl From<&CacheKind> for v1::CacheGroup {
    fn from(kind: &CacheKind) -> Self {
        match *kind {
            CacheKind::Full => Self { window: None },
            CacheKind::Window(tokens) => Self { window: Some(tokens) },
        }
    }
}

impl v1::LinkHello {
    pub fn cache_groups(&self) -> CacheGroups {
        let kind = |group: &v1::CacheGroup| group.window.map_or(CacheKind::Full, CacheKind::Window);
        let mut kinds: Vec<_> = self.cache_groups.iter().map(kind).collect();
        kinds.sort();
        let groups =
            if kinds.is_empty() { CacheGroups::default() } else { CacheGroups::new(&kinds) };
        groups.with_state(self.state_pages as usize)
    }

    pub fn limits(&self) -> RequestLimits {
        RequestLimits {
            max_model_len: self.max_model_len,
            vocab_size: self.vocab_size,
            pools: self.pooler.is_some(),
        }
    }

    /// As far as it bears on routing.
    pub fn scheduler_config(&self) -> SchedulerConfig {
        let Self { max_num_seqs, max_num_batched_tokens, max_model_len, .. } = *self;
        SchedulerConfig {
            max_queued_tokens: self.max_queued_tokens,
            prefix_caching: self.prefix_caching,
            ..SchedulerConfig::new(max_num_seqs, max_num_batched_tokens, max_model_len)
        }
    }
}

/// Checks only what the wire format cannot express; [`Request::validate`] does the rest. The images
/// are left out, since they have to be decoded.
impl TryFrom<v1::LinkRequest> for Request {
    type Error = InvalidRequest;

    fn try_from(wire: v1::LinkRequest) -> Result<Self, InvalidRequest> {
        let sampling = wire
            .sampling
            .ok_or_else(|| InvalidRequest { field: "sampling", problem: "is missing".into() })?;
        let hash = |field, bytes: Vec<u8>| {
            bytes.try_into().map_err(|bytes: Vec<u8>| InvalidRequest {
                field,
                problem: format!("must have 32 bytes, not {}", bytes.len()),
            })
        };
        let cache_key = hash("cache_key", wire.cache_key)?;
        let adapter = wire.adapter.map(|digest| hash("adapter", digest)).transpose()?;
        Ok(Self {
            tokens: wire.token_ids,
            prompt_len: wire.prompt_len,
            max_tokens: wire.max_tokens,
            min_tokens: wire.min_tokens,
            stop_tokens: wire.stop_token_ids,
            sampling: sampling.into(),
            tenant: TenantId(wire.tenant),
            priority: wire.priority,
            cache_key: CacheKey(cache_key),
            prompt_logprobs: wire.prompt_logprobs,
            routed_experts_from: wire.routed_experts_from,
            grammar: wire.grammar.map(Into::into),
            always_cached: false,
            images: Vec::new(),
            adapter: adapter.map(AdapterDigest).map(Adapter::named),
            pooling: wire.pooling.map(|it| PoolingParams { second_segment: it.second_segment }),
        })
    }
}

impl From<SamplingParams> for v1::LinkSampling {
    fn from(params: SamplingParams) -> Self {
        Self {
            temperature: params.temperature,
            top_k: params.top_k,
            top_p: params.top_p,
            min_p: params.min_p,
            repetition_penalty: params.repetition_penalty,
            frequency_penalty: params.frequency_penalty,
            presence_penalty: params.presence_penalty,
            seed: params.seed,
            logit_bias: to_wire(params.logit_bias),
            suppress_tokens: params.suppress_tokens,
            begin_suppress_tokens: params.begin_suppress_tokens,
            logprobs: params.logprobs,
            logprobs_mode: v1::LinkLogprobsMode::from(params.logprobs_mode).into(),
        }
    }
}

impl From<v1::LinkSampling> for SamplingParams {
    fn from(wire: v1::LinkSampling) -> Self {
        Self {
            logprobs_mode: wire.logprobs_mode().into(),
            temperature: wire.temperature,
            top_k: wire.top_k,
            top_p: wire.top_p,
            min_p: wire.min_p,
            repetition_penalty: wire.repetition_penalty,
            frequency_penalty: wire.frequency_penalty,
            presence_penalty: wire.presence_penalty,
            seed: wire.seed,
            logit_bias: from_wire(wire.logit_bias),
            suppress_tokens: wire.suppress_tokens,
            begin_suppress_tokens: wire.begin_suppress_tokens,
            logprobs: wire.logprobs,
        }
    }
}

impl From<LogprobsMode> for v1::LinkLogprobsMode {
    fn from(mode: LogprobsMode) -> Self {
        match mode {
            LogprobsMode::RawLogprobs => Self::RawLogprobs,
            LogprobsMode::ProcessedLogprobs => Self::ProcessedLogprobs,
            LogprobsMode::RawLogits => Self::RawLogits,
            LogprobsMode::ProcessedLogits => Self::ProcessedLogits,
        }
    }
}

impl From<v1::LinkLogprobsMode> for LogprobsMode {
    fn from(wire: v1::LinkLogprobsMode) -> Self {
        match wire {
            v1::LinkLogprobsMode::RawLogprobs => Self::RawLogprobs,
            v1::LinkLogprobsMode::ProcessedLogprobs => Self::ProcessedLogprobs,
            v1::LinkLogprobsMode::RawLogits => Self::RawLogits,
            v1::LinkLogprobsMode::ProcessedLogits => Self::ProcessedLogits,
        }
    }
}

impl From<RoutingShape> for v1::LinkRouting {
    fn from(RoutingShape { layers, top_k, experts }: RoutingShape) -> Self {
        Self { layers: layers as u32, top_k: top_k as u32, experts: experts as u32 }
    }
}

impl From<v1::LinkRouting> for RoutingShape {
    fn from(v1::LinkRouting { layers, top_k, experts }: v1::LinkRouting) -> Self {
        Self { layers: layers as usize, top_k: top_k as usize, experts: experts as usize }
    }
}

fn to_wire(values: Vec<(TokenId, f32)>) -> Vec<v1::LinkTokenValue> {
    values.into_iter().map(|(token_id, value)| v1::LinkTokenValue { token_id, value }).collect()
}

fn from_wire(values: Vec<v1::LinkTokenValue>) -> Vec<(TokenId, f32)> {
    values.into_iter().map(|entry| (entry.token_id, entry.value)).collect()
}

impl From<Logprobs> for v1::LinkLogprobs {
    fn from(logprobs: Logprobs) -> Self {
        Self { chosen: logprobs.chosen, top: to_wire(logprobs.top) }
    }
}

impl From<v1::LinkLogprobs> for Logprobs {
    fn from(wire: v1::LinkLogprobs) -> Self {
        Self { chosen: wire.chosen, top: from_wire(wire.top) }
    }
}

impl From<SampledToken> for v1::LinkToken {
    fn from(token: SampledToken) -> Self {
        Self { id: token.id, logprobs: token.logprobs.map(Into::into) }
    }
}

impl From<v1::LinkToken> for SampledToken {
    fn from(wire: v1::LinkToken) -> Self {
        Self { id: wire.id, logprobs: wire.logprobs.map(Into::into) }
    }
}

/// How a request ended: with a reason or with an error.
pub type End = Result<FinishReason, tonic::Status>;

impl From<End> for v1::link_output::End {
    fn from(end: End) -> Self {
        match end {
            Ok(FinishReason::Stop) => Self::Finish(v1::LinkFinish::Stop.into()),
            Ok(FinishReason::Length) => Self::Finish(v1::LinkFinish::Length.into()),
            Ok(FinishReason::Cancelled) => Self::Finish(v1::LinkFinish::Cancelled.into()),
            Err(status) => Self::Failure(v1::LinkFailure {
                code: status.code().into(),
                message: status.message().to_owned(),
            }),
        }
    }
}

impl From<v1::link_output::End> for End {
    fn from(wire: v1::link_output::End) -> Self {
        match wire {
            v1::link_output::End::Finish(reason) => match reason.try_into() {
                Ok(v1::LinkFinish::Stop) => Ok(FinishReason::Stop),
                Ok(v1::LinkFinish::Length) => Ok(FinishReason::Length),
                Ok(v1::LinkFinish::Cancelled) => Ok(FinishReason::Cancelled),
                Ok(v1::LinkFinish::Unspecified) | Err(_) => Err(tonic::Status::internal(format!(
                    "the worker ended the request with the unknown reason {reason}"
                ))),
            },
            v1::link_output::End::Failure(failure) => {
                Err(tonic::Status::new(failure.code.into(), failure.message))
            }
        }
    }
}

impl From<BatchExecutionDescriptor> for v1::BatchExecutionDescriptor {
    fn from(descriptor: BatchExecutionDescriptor) -> Self {
        let mode = match descriptor.mode {
            BatchMode::Uniform => v1::BatchMode::Uniform,
            BatchMode::Mixed => v1::BatchMode::Mixed,
            BatchMode::Eager => v1::BatchMode::Eager,
        };
        Self {
            mode: mode.into(),
            num_tokens: descriptor.num_tokens,
            num_reqs: descriptor.num_reqs,
            uniform_token_count: descriptor.uniform_token_count,
        }
    }
}
