//! A decoder or an encoder as a list of blocks. Families build these, and executors run them.

mod attention;
mod embedding;
mod encoder;
mod latent;
mod linear;
mod mlp;
mod norm;
mod pooler;
mod recurrent;
mod stacked;
mod tower;

use std::iter;

use baton_core::{CacheKind, CacheLayer};

pub use self::{
    attention::{Attention, HeadNorm, KeysValues, KvScales, QueryScaling},
    embedding::{Embedding, Head, PerLayerEmbedding, PerLayerGate},
    encoder::{Encoder, EncoderBlock, Numbering, TextEncoder},
    latent::{Bottleneck, Indexer, KeyChoice, Latent, Pairing},
    linear::{Linear, Weight},
    mlp::{Activation, ExpertGroups, Mlp, Moe, Router, Scoring, SharedExpert},
    norm::{LayerNorm, Norm},
    pooler::{Pooler, Pooling},
    recurrent::{Convolution, Recurrent, Rule},
    stacked::StackedWeight,
    tower::{
        Affine, AxialRope, Clamp, ClampedBranch, HeadStage, ImageSight, ImageTokens, Mrope,
        PatchPositions, PixelOrder, Tower, TowerLayers, TowerSection,
    },
};
use crate::MappedFiles;

/// Turns tokens into logits.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The longest context that the model supports.
    pub max_positions: usize,
    /// Names a choice of arithmetic that the model's files leave open. Executors add it to their
    /// numerics class.
    pub numerics: Option<&'static str>,
    pub embedding: Embedding,
    pub blocks: Vec<Block>,
    pub head: Head,
    /// Those of its own folder. A drafter may also have tensors of its target's.
    pub files: MappedFiles,
}

/// One update of the residual stream: `x = (x + branch_scale * branch(x)) * scale`.
#[derive(Clone, Debug)]
pub struct Block {
    /// The checkpoint's layer that the block is part of. Drafters name their taps by it.
    pub layer: usize,
    pub branch: Branch,
    pub branch_scale: f32,
    pub scale: f32,
}

/// `post(op(pre(x)))`.
#[derive(Clone, Debug)]
pub struct Branch {
    pub pre: Option<Norm>,
    pub op: Op,
    pub post: Option<Norm>,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a layer has only a few")]
pub enum Op {
    Attention(Attention),
    Latent(Latent),
    Recurrent(Recurrent),
    Mlp(Mlp),
    Moe(Moe),
    PerLayerGate(PerLayerGate),
    /// Each branch reads the op's input, and their outputs are added in order.
    Sum(Vec<Branch>),
}

impl Decoder {
    /// The number of the checkpoint's layers. Each is made of several blocks.
    pub fn num_layers(&self) -> usize {
        self.blocks.last().map_or(0, |block| block.layer + 1)
    }

    /// Every op in the order in which it runs, a sum before its terms.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.blocks.iter().flat_map(|block| block.branch.ops())
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.ops().filter_map(|op| if let Op::Attention(x) = op { Some(x) } else { None })
    }

    /// In the order of [`Latent::cache_layer`].
    pub fn latents(&self) -> impl Iterator<Item = &Latent> {
        self.ops().filter_map(|op| if let Op::Latent(x) = op { Some(x) } else { None })
    }

    /// In the order of [`Recurrent::state_layer`].
    pub fn recurrents(&self) -> impl Iterator<Item = &Recurrent> {
        self.ops().filter_map(|op| if let Op::Recurrent(x) = op { Some(x) } else { None })
    }

    pub fn moes(&self) -> impl Iterator<Item = &Moe> {
        self.ops().filter_map(|op| if let Op::Moe(x) = op { Some(x) } else { None })
    }

    /// `None` if no layer has experts.
    pub fn routing_shape(&self) -> Option<baton_core::RoutingShape> {
        Some(baton_core::RoutingShape {
            layers: self.num_layers(),
            top_k: self.moes().map(|moe| moe.router.top_k).max()?,
            experts: self.moes().map(|moe| moe.experts.len()).max()?,
        })
    }

    /// The matrices of the blocks, with every expert's but without the routers'.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.ops().flat_map(Op::linears)
    }

    /// The layers that store KV, in the order of [`Attention::cache_layer`]. `page_bytes` gives
    /// the size of one page of a layer on the executor that asks.
    pub fn cache_layers(&self, page_bytes: impl Fn(&Attention) -> usize) -> Vec<CacheLayer> {
        let layer = |attention: &Attention| CacheLayer {
            kind: attention.window.map_or(CacheKind::Full, CacheKind::Window),
            page_bytes: page_bytes(attention),
        };
        self.attentions().filter(|attention| attention.kv.is_some()).map(layer).collect()
    }

    /// The same for latent attention: the entries of each layer, and then the keys of each indexer.
    /// `page_bytes` gives the size of a page that has that many values for each token.
    pub fn latent_cache_layers(&self, page_bytes: impl Fn(usize) -> usize) -> Vec<CacheLayer> {
        let keys = self.latents().filter_map(Latent::indexer).map(|indexer| indexer.head_dim);
        let widths = self.latents().map(Latent::entry_dim).chain(keys);
        widths.map(|x| CacheLayer { kind: CacheKind::Full, page_bytes: page_bytes(x) }).collect()
    }

    /// Where among those the keys of this layer's indexer are.
    pub fn index_cache_layer(&self, latent: &Latent) -> usize {
        let earlier = self.latents().take(latent.cache_layer).filter_map(Latent::indexer);
        self.latents().count() + earlier.count()
    }

    /// A short hash of the layers' [`KvScales`], if any layer has them. They are no part of the
    /// fingerprint, so an executor that applies them adds this to its numerics class.
    pub fn kv_scales_digest(&self) -> Option<String> {
        let mut hasher = blake3::Hasher::new();
        for attention in self.attentions() {
            if let Some(KvScales { k, v }) = attention.kv.as_ref().and_then(|kv| kv.scales) {
                let words = [attention.cache_layer as u32, k.to_bits(), v.to_bits()];
                hasher.update(words.map(u32::to_le_bytes).as_flattened());
            }
        }
        (hasher.count() > 0).then(|| hasher.finalize().to_hex()[..16].to_owned())
    }
}

impl Block {
    /// `x = x + branch(x)`.
    pub(crate) fn new(layer: usize, branch: Branch) -> Self {
        Self { layer, branch, branch_scale: 1.0, scale: 1.0 }
    }
}

impl Branch {
    /// An op that comes after a norm.
    pub(crate) fn after(pre: Norm, op: Op) -> Self {
        Self { pre: Some(pre), op, post: None }
    }

    /// An op that comes before a norm.
    pub(crate) fn before(op: Op, post: Norm) -> Self {
        Self { pre: None, op, post: Some(post) }
    }

    pub(crate) fn between(pre: Norm, op: Op, post: Norm) -> Self {
        Self { pre: Some(pre), op, post: Some(post) }
    }

    /// Its op, and then those of a sum's terms.
    pub fn ops(&self) -> Vec<&Op> {
        let terms = if let Op::Sum(terms) = &self.op { &terms[..] } else { &[] };
        iter::once(&self.op).chain(terms.iter().flat_map(Self::ops)).collect()
    }
}

impl Op {
    /// Its own matrices, so none for a sum. A router's is left out.
    pub fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Attention(attention) => attention.linears().collect(),
            Self::Latent(latent) => latent.linears().collect(),
            Self::Recurrent(recurrent) => recurrent.linears().collect(),
            Self::Mlp(mlp) => mlp.linears().collect(),
            Self::Moe(moe) => moe.linears().collect(),
            Self::PerLayerGate(gate) => vec![&gate.gate, &gate.projection],
            Self::Sum(_) => Vec::new(),
        }
    }
}
