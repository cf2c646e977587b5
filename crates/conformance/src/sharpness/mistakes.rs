//! Decoders that are each wrong in one way.

use std::sync::Arc;

use baton_core::PAGE_TOKENS;
use baton_model::{
    Activation, Attention, Branch, Decoder, HeadNorm, Indexer, KeyChoice, Latent, Mlp, Moe, Op,
    Pairing, Recurrent, Rope, Rule, Scoring, Tensor,
};

/// Only the first layers get a wrong window, since each mistake costs a pass over the cases.
const WINDOWED_LAYERS_MAX: usize = 3;

/// Each wrong decoder with its mistake in words. Only mistakes that apply to `right` are made.
pub(super) fn wrong_decoders(right: &Decoder) -> Vec<(String, Decoder)> {
    let mut mistakes = Mistakes { right, wrong: Vec::new() };
    mistakes.in_scales();
    mistakes.in_rope();
    mistakes.in_attention();
    mistakes.in_latents();
    mistakes.in_recurrence();
    mistakes.in_windows();
    mistakes.in_experts();
    mistakes.wrong
}

struct Mistakes<'a> {
    right: &'a Decoder,
    wrong: Vec<(String, Decoder)>,
}

/// Sets `place`, and says whether that changed it.
fn set<T: PartialEq>(place: &mut T, value: T) -> bool {
    std::mem::replace(place, value) != *place
}

/// Applies `change` to each value. It is always a change.
fn map_values(tensor: &mut Tensor, change: impl Fn(f32) -> f32) -> bool {
    let values: Vec<_> = tensor.to_f32().into_iter().map(change).collect();
    *tensor = Tensor::from_f32(&values, tensor.shape());
    true
}

/// Calls `change` on the op of `branch` and on those of its terms. True if any call was.
fn change_ops(branch: &mut Branch, change: &impl Fn(&mut Op) -> bool) -> bool {
    match &mut branch.op {
        Op::Sum(terms) => terms.iter_mut().fold(false, |any, term| change_ops(term, change) | any),
        op => change(op),
    }
}

impl Mistakes<'_> {
    /// `change` says whether it changed anything.
    fn add(&mut self, mistake: &str, change: impl FnOnce(&mut Decoder) -> bool) {
        let mut decoder = self.right.clone();
        if change(&mut decoder) {
            self.wrong.push((mistake.into(), decoder));
        }
    }

    fn add_to_blocks(&mut self, mistake: &str, change: impl Fn(&mut baton_model::Block) -> bool) {
        self.add(mistake, |x| x.blocks.iter_mut().fold(false, |any, block| change(block) | any));
    }

    fn add_to_attention(&mut self, mistake: &str, change: impl Fn(&mut Attention) -> bool) {
        let change = |op: &mut Op| if let Op::Attention(x) = op { change(x) } else { false };
        self.add_to_blocks(mistake, |block| change_ops(&mut block.branch, &change));
    }

    fn add_to_latents(&mut self, mistake: &str, change: impl Fn(&mut Latent) -> bool) {
        let change = |op: &mut Op| if let Op::Latent(x) = op { change(x) } else { false };
        self.add_to_blocks(mistake, |block| change_ops(&mut block.branch, &change));
    }

    fn add_to_indexers(&mut self, mistake: &str, change: impl Fn(&mut Indexer) -> bool) {
        self.add_to_latents(mistake, |latent| match &mut latent.keys {
            KeyChoice::Indexed(indexer) => change(indexer),
            KeyChoice::All | KeyChoice::Reused => false,
        });
    }

    fn add_to_recurrence(&mut self, mistake: &str, change: impl Fn(&mut Recurrent) -> bool) {
        let change = |op: &mut Op| if let Op::Recurrent(x) = op { change(x) } else { false };
        self.add_to_blocks(mistake, |block| change_ops(&mut block.branch, &change));
    }

    fn add_to_rope(&mut self, mistake: &str, change: impl Fn(&mut Rope) -> bool) {
        self.add_to_attention(mistake, |x| x.rope.as_mut().map(Arc::make_mut).is_some_and(&change));
        self.add_to_latents(mistake, |x| change(Arc::make_mut(&mut x.rope)));
    }

    /// In one layer, or else in all.
    fn add_to_moe(
        &mut self,
        mistake: &str,
        layer: Option<usize>,
        change: impl Fn(&mut Moe) -> bool,
    ) {
        let change = |op: &mut Op| if let Op::Moe(x) = op { change(x) } else { false };
        self.add_to_blocks(mistake, |block| {
            layer.is_none_or(|layer| layer == block.layer) && change_ops(&mut block.branch, &change)
        });
    }

    fn add_to_experts(&mut self, mistake: &str, change: impl Fn(&mut Mlp) -> bool) {
        self.add_to_moe(mistake, None, |x| {
            x.experts.iter_mut().fold(false, |any, x| change(x) | any)
        });
    }

    fn in_scales(&mut self) {
        self.add("no embedding scale", |x| set(&mut x.embedding.scale, 1.0));
        self.add("no logit scale", |x| set(&mut x.head.scale, 1.0));
        self.add("no cap on logits", |x| x.head.softcap.take().is_some());
        self.add("no offset in the final norm", |x| set(&mut x.head.norm.offset, 0.0));
        self.add_to_blocks("no residual scale", |x| set(&mut x.branch_scale, 1.0));
        self.add_to_blocks("no layer scalar", |x| set(&mut x.scale, 1.0));
        self.add("no scale on per-layer embeddings", |x| {
            x.embedding.per_layer.as_mut().is_some_and(|x| set(&mut x.table_scale, 1.0))
        });
    }

    fn in_rope(&mut self) {
        // Unscaled frequencies fall from 1 by a constant ratio. Linear scaling keeps that ratio,
        // and most other kinds leave the fastest pairs alone.
        self.add_to_rope("no RoPE scaling", |Rope { inv_freq, .. }| {
            let ratio = f64::from(inv_freq[1]) / f64::from(inv_freq[0]);
            let unscaled: Vec<_> =
                (0..inv_freq.len()).map(|i| ratio.powi(i as i32) as f32).collect();
            let is_scaled = unscaled.iter().zip(&*inv_freq).any(|(plain, x)| plain / x > 1.01);
            is_scaled && set(inv_freq, unscaled)
        });
        self.add_to_rope("RoPE slowed by a tenth", |Rope { inv_freq, .. }| {
            let slowed = inv_freq.iter().map(|x| x * 0.9).collect();
            set(inv_freq, slowed)
        });
        self.add_to_rope("no RoPE magnitude", |rope| set(&mut rope.magnitude, 1.0));
        let first =
            self.right.attentions().next().and_then(|x| Some((x.rope.clone()?, x.head_dim)));
        let Some((rope, head_dim)) = first else { return };
        self.add_to_attention("the first layer's RoPE in all", |x| {
            x.head_dim == head_dim && set(&mut x.rope, Some(rope.clone()))
        });
    }

    fn in_attention(&mut self) {
        self.add_to_attention("the usual attention scale", |x| {
            set(&mut x.scale, (x.head_dim as f64).powf(-0.5) as f32)
        });
        self.add_to_attention("no scaling of queries", |x| x.query_scaling.take().is_some());
        self.add_to_attention("no output gate", |x| x.gate.take().is_some());
        self.add_to_attention("no sinks", |x| x.sinks.take().is_some());
        self.add_to_attention("no norm of queries", |x| x.q_norm.take().is_some());
        self.add_to_attention("no norm of values", |x| {
            x.kv.as_mut().and_then(|kv| kv.v_norm.take()).is_some()
        });
        self.add_to_attention("keys normed without their weights", |x| {
            let Some(HeadNorm::EachHead(norm) | HeadNorm::AllHeads(norm)) =
                x.kv.as_mut().and_then(|kv| kv.k_norm.as_mut())
            else {
                return false;
            };
            norm.weight.take().is_some()
        });
    }

    fn in_latents(&mut self) {
        let swap = |pairing: &mut Pairing| match pairing {
            Pairing::Halves => set(pairing, Pairing::Interleaved),
            Pairing::Interleaved => set(pairing, Pairing::Halves),
        };
        self.add_to_latents("the usual attention scale", |x| {
            set(&mut x.scale, ((x.nope_dim + x.rope_dim) as f64).powf(-0.5) as f32)
        });
        self.add_to_latents("the other pairs in RoPE", |x| swap(&mut x.pairing));
        self.add_to_latents("latents normed without their weights", |x| {
            x.kv_norm.weight.take().is_some()
        });
        self.add_to_latents("queries normed without their weights", |x| {
            x.q_down.as_mut().and_then(|down| down.norm.weight.take()).is_some()
        });
        self.add_to_indexers("the other pairs in the indexer's RoPE", |x| swap(&mut x.pairing));
        self.add_to_indexers("twice as many positions", |x| {
            x.top_k *= 2;
            true
        });
        self.add_to_indexers("no bias on the indexer's keys", |x| {
            map_values(&mut x.k_norm.bias, |_| 0.0)
        });
    }

    fn in_recurrence(&mut self) {
        self.add_to_recurrence("a decay faster by a half", |x| {
            map_values(&mut x.a_log, |a| a + 0.4)
        });
        self.add_to_recurrence("no bias on dt", |x| map_values(&mut x.dt_bias, |_| 0.0));
        self.add_to_recurrence("no bias in the convolution", |x| {
            x.convolution.bias.take().is_some()
        });
        self.add_to_recurrence("a norm without its weights", |x| x.norm.weight.take().is_some());
        self.add_to_recurrence("no skip, or beta from dt", |x| match &mut x.rule {
            Rule::Mamba2 { skip } => map_values(skip, |_| 0.0),
            Rule::Delta { beta } => {
                beta.clone_from(&x.dt);
                true
            }
        });
    }

    /// Layers that share KV change together.
    fn in_windows(&mut self) {
        let storing = self.right.attentions().filter(|attention| attention.kv.is_some());
        for &Attention { window, cache_layer, .. } in storing.take(WINDOWED_LAYERS_MAX) {
            let wrong = match window {
                Some(window) => vec![None, Some(window - 1), Some(window + 1)],
                None => vec![Some(PAGE_TOKENS as u32)],
            };
            for window in wrong {
                self.add_to_attention(
                    &format!("the window {window:?} in layer {cache_layer}"),
                    |x| x.cache_layer == cache_layer && set(&mut x.window, window),
                );
            }
        }
    }

    fn in_experts(&mut self) {
        let Some(Moe { router, .. }) = self.right.moes().next() else { return };
        for top_k in [router.top_k - 1, router.top_k + 1] {
            self.add_to_moe(&format!("{top_k} experts"), None, |x| set(&mut x.router.top_k, top_k));
        }
        // A norm after the experts undoes any factor that all their weights share.
        if router.norm.is_none() {
            self.add_to_moe("the other normalization of experts", None, |x| {
                set(&mut x.router.normalize, !router.normalize)
            });
        }
        self.add_to_moe("no norm before the router", None, |x| x.router.norm.take().is_some());
        self.add_to_moe("no groups", None, |x| x.router.groups.take().is_some());
        self.add_to_moe("no shared expert", None, |x| x.shared.take().is_some());
        self.add_to_moe("no gate on the shared expert", None, |x| {
            x.shared.as_mut().and_then(|shared| shared.gate.take()).is_some()
        });
        self.add_to_moe("no bias on scores", None, |x| match &mut x.router.scoring {
            Scoring::Sigmoid { bias } => map_values(bias, |_| 0.0),
            Scoring::Softmax => false,
        });
        self.add_to_moe("no expert scales", None, |x| x.router.expert_scales.take().is_some());
        self.add_to_moe("no bias in the router", None, |x| x.router.linear.bias.take().is_some());
        self.add_to_experts("no bias on gates", |x| {
            x.gate.as_mut().and_then(|gate| gate.bias.take()).is_some()
        });
        self.add_to_experts("no bias on experts' outputs", |x| x.down.bias.take().is_some());
        self.add_to_experts("no limit in the activation", |x| match &mut x.activation {
            Activation::ClampedSwiglu { limit } => set(limit, f32::INFINITY),
            _ => false,
        });
        for layer in 0..self.right.num_layers() {
            self.add_to_moe(&format!("one wrong expert in layer {layer}"), Some(layer), |x| {
                let last = x.experts.len() - 1;
                x.experts[last] = x.experts[0].clone();
                true
            });
        }
    }
}
