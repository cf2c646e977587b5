//! Latent attention, in which all heads read one short vector for each token, and its sparse form.

use std::sync::Arc;

use super::{LayerNorm, Linear, Norm};
use crate::Rope;

/// A token's cache entry is its latent `c` and then its rotary key `r`. Heads attend to the entries
/// as they are, in a prefill too, so that a token's bits do not depend on how it is computed:
///
/// ```text
/// c, r     = kv_down(x)
/// entry    = kv_norm(c), rotate(r)
/// n, p     = q(q_down(x)) of head h                  `nope_dim` and `rope_dim` values
/// query    = Kₕᵀ n, rotate(p)                        as long as an entry
/// mix      = Σ softmax(scale * query · entry) * (the entry's latent)
/// output   = o(Vₕ mix of every head)
/// ```
///
/// A decoder that has these has no other kind of attention, and all have one shape.
#[derive(Clone, Debug)]
pub struct Latent {
    pub heads: usize,
    pub latent_dim: usize,
    /// The part of a query head that does not turn.
    pub nope_dim: usize,
    /// The part that does. Even.
    pub rope_dim: usize,
    pub value_dim: usize,
    /// Multiplies the products of queries and entries before the softmax.
    pub scale: f32,
    /// Has `rope_dim / 2` pairs.
    pub rope: Arc<Rope>,
    pub pairing: Pairing,
    /// Without it, `q` reads the op's input.
    pub q_down: Option<Bottleneck>,
    /// `heads * (nope_dim + rope_dim)` outputs.
    pub q: Linear,
    /// `latent_dim + rope_dim` outputs.
    pub kv_down: Linear,
    pub kv_norm: Norm,
    /// `[heads * (nope_dim + value_dim), latent_dim]`: for each head `Kₕ` and then `Vₕ`. It has no
    /// bias. Executors widen it, since a transposed matrix does not fit a quantized format's scales.
    pub kv_up: Linear,
    pub o: Linear,
    pub keys: KeyChoice,
    /// An index among the latent layers, in their order.
    pub cache_layer: usize,
}

/// `norm(linear(x))`.
#[derive(Clone, Debug)]
pub struct Bottleneck {
    pub linear: Linear,
    pub norm: Norm,
}

/// Which two dimensions make pair `i` of a [`Rope`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `i` and `i + pairs`.
    Halves,
    /// `2 * i` and `2 * i + 1`.
    Interleaved,
}

/// Which of the positions up to its own a token attends to.
#[derive(Clone, Debug)]
pub enum KeyChoice {
    All,
    Indexed(Box<Indexer>),
    /// Those that the last indexer before this layer chose.
    Reused,
}

/// Chooses the `top_k` positions with the highest scores, the earlier first among equals. Zeros of
/// either sign are equal. Attention adds the chosen entries in the order of their positions.
///
/// ```text
/// key      = rotate(k_norm(k(x)))                    cached for each token
/// query    = rotate(q(q_down(x))) of head h          `q_down` is the layer's
/// score    = Σₕ weights(x)ₕ * max(query · key, 0)
/// ```
///
/// The layer's [`Rope`] turns the first `rope_dim` values of a query head and of a key. The
/// published score has a positive factor too, which changes no choice.
#[derive(Clone, Debug)]
pub struct Indexer {
    pub heads: usize,
    /// At least the layer's `rope_dim`.
    pub head_dim: usize,
    pub top_k: usize,
    pub pairing: Pairing,
    /// `heads * head_dim` outputs.
    pub q: Linear,
    /// `head_dim` outputs.
    pub k: Linear,
    pub k_norm: LayerNorm,
    /// `heads` outputs. It is often stored more precisely than the two above.
    pub weights: Linear,
}

impl Latent {
    /// The values of one cache entry.
    pub fn entry_dim(&self) -> usize {
        self.latent_dim + self.rope_dim
    }

    pub fn indexer(&self) -> Option<&Indexer> {
        if let KeyChoice::Indexed(indexer) = &self.keys { Some(indexer) } else { None }
    }

    /// `Kₕ`, which is `[nope_dim, latent_dim]`.
    pub fn key_up(&self, head: usize) -> Linear {
        let first = head * (self.nope_dim + self.value_dim);
        self.kv_up.rows(first..first + self.nope_dim)
    }

    /// `Vₕ`, which is `[value_dim, latent_dim]`.
    pub fn value_up(&self, head: usize) -> Linear {
        let end = (head + 1) * (self.nope_dim + self.value_dim);
        self.kv_up.rows(end - self.value_dim..end)
    }

    /// Any `q_down`, then `q`, `kv_down`, `kv_up` and `o`, then any indexer's.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let q_down = self.q_down.iter().map(|down| &down.linear);
        let indexer = self.indexer().into_iter().flat_map(|x| [&x.q, &x.k, &x.weights]);
        q_down.chain([&self.q, &self.kv_down, &self.kv_up, &self.o]).chain(indexer)
    }
}
