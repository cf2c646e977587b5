//! A whole decoder: its embedding, blocks and head, in the order of their launches.

use std::{borrow::Cow, sync::Arc};

use baton_core::{CacheKind, CacheLayout, GroupId, StepPlan};
use baton_model::{self as model, Decoder, ImageSlots, ImageTokens};

use super::{
    Builder, Logits, Pass, PassSize, Peers, Pooler, Taps,
    attention::{AttentionLayers, StoredLayer},
    block::Block,
    embedding::Embedding,
    head::Head,
    input::BlockInput,
    residual::{Residual, Update},
};
use crate::{
    cache::Pool,
    error::Result,
    linear::{
        Gemm, Matrix,
        compact::{Copies, CopyLimits},
    },
    runtime::{Region, Scratch, Stream},
    step::{Encoder, Slots},
};

/// How a network is tied to a tower or a drafter, or a drafter's to its target.
#[derive(Default)]
pub struct Wiring<'a> {
    /// The layers whose input is kept. The number of layers stands for the final norm's input.
    pub taps: &'a [usize],
    /// What is applied to each of them before it is kept.
    pub tap_norm: Option<&'a model::Norm>,
    /// Whether all layers share one page table and keep every page, whatever their windows.
    pub one_table: bool,
    /// Present if the model gives embeddings or scores in place of logits.
    pub pooler: Option<&'a model::Pooler>,
    /// Matrices that the GPU has already.
    pub embedding: Option<Matrix>,
    pub head: Option<Matrix>,
    /// What the first block reads in place of the residual stream.
    pub first_input: Option<Region>,
    /// Present if steps may have images.
    pub images: Option<ImageTokens>,
    /// Present if its weights may get compact copies.
    pub copies: Option<CopyLimits>,
}

pub struct Network {
    pub layout: CacheLayout,
    /// Of one sequence's recurrent state.
    pub state_pages: usize,
    pub stored_layers: Vec<StoredLayer>,
    pub slots: Slots,
    pub residual: Residual,
    pub embedding: Embedding,
    blocks: Vec<Block>,
    pub head: Head,
    pub pooler: Option<Pooler>,
    pub taps: Taps,
    /// The block that makes only keys and values for the tokens that no logits follow. The blocks
    /// after it do not see those tokens at all.
    narrowing_block: Option<usize>,
    /// Names the formats of the blocks' weights.
    pub formats: String,
    pub gemm: Arc<Gemm>,
    pub copies: Option<Copies>,
    #[cfg_attr(
        not(all(test, feature = "gpu-tests")),
        expect(dead_code, reason = "checks spoil it")
    )]
    pub scratch: Scratch,
}

impl Network {
    /// With `deterministic`, a row's bits do not depend on the rest of its step.
    pub fn new(
        mut builder: Builder,
        decoder: &Decoder,
        wiring: Wiring,
        deterministic: bool,
    ) -> Result<Self> {
        builder.require_width("hidden_size", decoder.hidden_size)?;
        let images = wiring.images;
        let sight = images.map(|images| images.sight).unwrap_or_default();
        let mut attention = AttentionLayers::new(&builder, decoder, wiring.one_table, sight)?;
        let groups = attention.layout.groups.len();
        let residual = Residual::new(&mut builder);
        let mrope = images.and_then(|images| images.mrope);
        let embedding = Embedding::new(&mut builder, decoder, groups, wiring.embedding, mrope)?;

        let mut blocks: Vec<Block> = Vec::new();
        for block in &decoder.blocks {
            // All planes of the features but the last are added after the first layers.
            let planes = images.map_or(0, |images| images.planes);
            if let Some(index) = blocks.len().checked_sub(1)
                && decoder.blocks[index].layer < block.layer
                && block.layer < planes
            {
                blocks[index].update.feature_plane = Some(block.layer - 1);
            }
            let input = match (&wiring.first_input, blocks.len()) {
                (Some(given), 0) => BlockInput::Given(given),
                (_, index) => BlockInput::Residual(update_before(&blocks, index)),
            };
            blocks.push(Block::new(&mut builder, block, input, &embedding, &mut attention)?);
        }
        let matrix = wiring.head.or_else(|| decoder.head.tied.then(|| embedding.table.clone()));
        let last = update_before(&blocks, blocks.len());
        let head = match wiring.pooler {
            None => Head::new(&mut builder, &decoder.head, matrix, last)?,
            Some(pooler) => Head::for_pooling(&mut builder, &decoder.head, pooler.pooling, last)?,
        };
        let pooler = wiring.pooler.map(|pooler| Pooler::new(&mut builder, pooler)).transpose()?;

        let first_block = |&layer| decoder.blocks.partition_point(|block| block.layer < layer);
        let tapped = wiring.taps.iter().map(first_block);
        let tapped: Vec<_> = tapped.map(|block| (block, update_before(&blocks, block))).collect();
        let taps = Taps::new(&mut builder, &tapped, wiring.tap_norm)?;
        // A tap and the log of experts keep every token, and ranks that share experts exchange as many as they agreed on.
        let attends = |op: &model::Op| matches!(op, model::Op::Attention(_));
        let needs_every_token = |op: &model::Op| {
            attends(op) || matches!(op, model::Op::Recurrent(_) | model::Op::Latent(_))
        };
        let last_needing =
            decoder.blocks.iter().rposition(|x| x.branch.ops().into_iter().any(needs_every_token));
        let narrowing_block = last_needing.filter(|&block| {
            !head.norms_every_token
                && attends(&decoder.blocks[block].branch.op)
                && !taps.follow(block)
                && builder.routing.is_none()
                && blocks[block..].iter().all(|block| block.update.feature_plane.is_none())
                && !builder.placement.shares_experts()
        });

        let state_pages = attention.layout.state_pages(builder.state_bytes);
        let full_groups = attention.layout.groups.partition_point(|&kind| kind == CacheKind::Full);
        let images = images.map(|x| ImageSlots::new(x, decoder.hidden_size, builder.limits.slots));
        let encoder = Encoder::new(builder.limits, groups, attention.planners())?
            .with_state(state_pages)
            .with_images(images)
            .with_sharing(full_groups);
        let slots = Slots::new(builder.loader, builder.stream, encoder)?;
        let formats = Vec::from_iter(builder.formats.iter().copied()).join("+");
        let (copies, stream) = (builder.compact_copies(wiring.copies)?, builder.stream);
        let (gemm, scratch) = builder.finish(deterministic)?;
        copies.iter().try_for_each(|copies| copies.make(stream))?;
        Ok(Self {
            layout: attention.layout,
            stored_layers: attention.stored,
            state_pages,
            slots,
            residual,
            embedding,
            blocks,
            head,
            pooler,
            taps,
            narrowing_block,
            formats,
            gemm,
            copies,
            scratch,
        })
    }

    /// The plan as a pass sees it, in which the last token of a pooled row is one that logits follow.
    pub fn plan_of_pass(plan: &StepPlan) -> Cow<'_, StepPlan> {
        let mut seen = Cow::Borrowed(plan);
        plan.pooled.iter().for_each(|pooled| seen.to_mut().rows[pooled.row].sample = true);
        seen
    }

    /// Follows the pass for `plan`.
    pub fn launch_pooler(&mut self, stream: &Stream, plan: &StepPlan) -> Result<()> {
        let Some(pooler) = &mut self.pooler else { return Ok(()) };
        pooler.launch((stream, &self.gemm), plan, self.head.states())
    }

    /// Only for a model that generates.
    pub fn logits(&self) -> Logits {
        let (values, stride) = self.head.logits().expect("a model that pools has no logits");
        Logits {
            values: values.address(),
            stride,
            places: self.embedding.positions.places(GroupId(0)),
            step: self.slots.step(),
            slots: self.slots.states(),
        }
    }

    /// Launches a pass as far as the embeddings, which start the residual stream.
    pub fn begin<'a>(
        &'a self,
        stream: &'a Stream,
        pool: &'a Pool,
        peers: Peers<'a>,
        size: PassSize,
    ) -> Result<Pass<'a>> {
        let Self { gemm, slots, .. } = self;
        let pass = Pass { stream, gemm, slots, pool, peers, size, is_narrowed: false };
        if let Some(shards) = peers.shards {
            shards.begin_pass();
        }
        slots.begin_step(stream)?;
        self.embedding.run(&pass, &self.residual)?;
        Ok(pass)
    }

    /// Launches the rest.
    pub fn finish(&self, mut pass: Pass) -> Result<()> {
        let PassSize { tokens, logits, .. } = pass.size;
        for (index, block) in self.blocks.iter().enumerate() {
            self.taps.keep(&pass, &self.residual, index)?;
            block.prepare(&pass, &self.residual)?;
            if self.narrowing_block == Some(index) && logits < tokens {
                if logits == 0 {
                    return Ok(());
                }
                self.residual.narrow(&mut pass)?;
            }
            block.run(&pass)?;
        }
        self.taps.keep(&pass, &self.residual, self.blocks.len())?;
        if logits == 0 {
            return Ok(());
        }
        self.head.run(&pass, &self.residual)
    }
}

fn update_before(blocks: &[Block], index: usize) -> &Update {
    static NONE: Update = Update::NONE;
    blocks[..index].last().map_or(&NONE, |block| &block.update)
}
