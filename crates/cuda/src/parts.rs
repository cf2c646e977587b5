//! All that an executor builds from a model. New weights build it again, into the same memory.

use std::sync::Arc;

use baton_core::Shard;
use baton_engine::ExecutorConfig;
use baton_model::{DraftModel, Model};

use crate::{
    CudaOptions,
    adapters::{Adapters, Sites},
    drafter::DraftNetwork,
    error::Result,
    layers::{Builder, Network, Wiring, moe::RoutedExperts},
    linear::compact::CopyLimits,
    runtime::{Loader, Stream},
    sampler::{Acceptor, Sampler},
    step::Limits,
    tower::{self, Tower},
};

/// What stays when the weights change.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub loader: &'a Loader,
    pub stream: &'a Stream,
    pub config: &'a ExecutorConfig,
    pub options: &'a CudaOptions,
    pub shard: Shard,
    pub copies: Option<CopyLimits>,
}

pub struct Parts {
    pub sampler: Option<Sampler>,
    pub network: Network,
    pub adapters: Option<Adapters>,
    pub routed: Option<RoutedExperts>,
    pub draft_network: Option<DraftNetwork>,
    pub acceptor: Option<Acceptor>,
    pub tower: Option<Arc<Tower>>,
    /// Everything about them that decides the bits of the results.
    pub numerics: String,
}

impl Parts {
    /// It runs under a [`Ledger`](crate::runtime::Ledger), so it captures no graph and meets no other shard.
    pub fn new(site: Site, model: &Model, drafter: Option<&DraftModel>) -> Result<Self> {
        let (Site { loader, stream, config, options, shard, copies }, decoder) =
            (site, &model.decoder);
        let limits = Limits::of(config, decoder.vocab_size);

        // The sampler comes first, so that its kernels compile while the weights are copied.
        let sampler = model.pooler.is_none().then(|| Sampler::new(loader, &limits)).transpose()?;
        let builder = Builder::new(loader, stream, limits, decoder.hidden_size);
        let mut builder = builder.with_options(options.fp8, options.placement, shard)?;
        let mut sites = config.adapters.map(|room| Sites::new(room, &limits, &mut builder.scratch));
        builder.adapters = sites.as_mut();
        let routed =
            if options.reports_experts { RoutedExperts::new(&mut builder, decoder)? } else { None };
        let vision = tower::vision_of(model).unwrap_or_else(|why| {
            tracing::warn!("serving text only: {why}");
            None
        });
        let wiring = Wiring {
            taps: drafter.map_or(&[], DraftModel::taps),
            tap_norm: drafter.and_then(|model| model.states.as_ref()?.tap_norm.as_ref()),
            pooler: model.pooler.as_ref().map(|(pooler, _)| pooler),
            images: vision.map(|vision| vision.tokens),
            copies,
            ..Wiring::default()
        };
        let network = Network::new(builder, decoder, wiring, options.deterministic)?;
        let adapters = sites.map(|sites| Adapters::new(stream.gpu(), sites)).transpose()?;
        let draft_network = drafter.filter(|_| shard.index == 0).map(|model| {
            DraftNetwork::new(loader, stream, model, &network, &limits, options.deterministic)
        });
        let draft_network = draft_network.transpose()?;
        let acceptor = |_| Acceptor::new(loader, stream, &network.stored_layers, &limits);
        let acceptor = config.speculation.map(acceptor).transpose()?;
        let tower = vision.filter(|_| shard.index == 0).map(|vision| {
            let sizes = [decoder.hidden_size, config.max_model_len as usize];
            Tower::new(loader, vision, sizes, options.deterministic).map(Arc::new)
        });
        let tower = tower.transpose()?;

        let mut numerics = options.numerics(&loader.gpu, &limits, &network.formats, shard)?;
        numerics.extend(decoder.numerics.map(|choice| format!("-{choice}")));
        let kv_scales = decoder.kv_scales_digest().filter(|_| options.fp8.kv);
        numerics.extend(kv_scales.map(|digest| format!("-{digest}")));
        Ok(Self { sampler, network, adapters, routed, draft_network, acceptor, tower, numerics })
    }
}
