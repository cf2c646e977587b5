//! A vision tower, and how a decoder treats the tokens that it makes.

use baton_core::TokenId;

use super::{Activation, Branch, Encoder, LayerNorm, Linear, Norm};
use crate::{Rope, Tensor};

/// Turns a tile into a row of features for each of its tokens.
///
/// A tile is cut into square patches, and a square of patches becomes a token. The patches are
/// ordered token by token, and both go row by row.
#[derive(Clone, Debug)]
pub struct Tower {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of a token, in patches.
    pub merge: usize,
    /// For each channel, a byte enters as `byte * scale + offset`.
    pub pixels: [Affine; 3],
    pub order: PixelOrder,
    pub embedding: Linear,
    /// Those of the embedding's input and of its output.
    pub embedding_norms: Option<[LayerNorm; 2]>,
    pub positions: PatchPositions,
    pub rope: Option<AxialRope>,
    /// They run one after another. A token's features are the output of each one's head, in order.
    /// The last is its embedding, and output `i` of the others is added after the decoder's layer
    /// `i` (DeepStack).
    pub sections: Vec<TowerSection>,
}

#[derive(Clone, Copy, Debug)]
pub struct Affine {
    pub scale: f32,
    pub offset: f32,
}

/// How a patch's values are laid out for the embedding.
#[derive(Clone, Copy, Debug)]
pub enum PixelOrder {
    /// `[channel, frame, y, x]`. A still image fills every frame.
    Planar { frames: usize },
    /// `[y, x, channel]`.
    Interleaved,
}

/// What is added to a patch's embedding.
#[derive(Clone, Debug)]
pub enum PatchPositions {
    /// `[side * side, hidden]`, stretched bilinearly so that its corners meet those of the tile.
    Grid { table: Tensor, side: usize },
    /// `[patches, hidden]` each. A patch gets the sum of its column's and its row's.
    Axes { columns: Tensor, rows: Tensor },
}

/// Turns half of each query's and key's pairs by the patch's row, and half by its column.
#[derive(Clone, Debug)]
pub struct AxialRope {
    /// Has the frequencies of one axis.
    pub rope: Rope,
    /// If set, each half of a head turns within itself, and the column's comes first. Otherwise the
    /// head turns as a whole, and the row's pairs come first.
    pub halves: bool,
}

#[derive(Clone, Debug)]
pub struct TowerSection {
    pub layers: TowerLayers,
    /// Applied in order to a copy of the patches' states.
    pub head: Vec<HeadStage>,
}

#[derive(Clone, Debug)]
pub enum TowerLayers {
    Encoder(Encoder),
    /// A decoder's branches, each added to the states, whose attention looks both ways.
    Branches(Vec<ClampedBranch>),
}

/// Attention with a KV head for each query head and a norm of each head, or a gated MLP.
#[derive(Clone, Debug)]
pub struct ClampedBranch {
    pub branch: Branch,
    /// For q, k, v and o, or for gate, up and down.
    pub clamps: Vec<Clamp>,
}

/// The least and the greatest value that enters a matmul, and that leaves it.
#[derive(Clone, Copy, Debug)]
pub struct Clamp {
    pub input: [f32; 2],
    pub output: [f32; 2],
}

/// Each reads its input as rows of its own width, so a wider one joins a token's patches.
#[derive(Clone, Debug)]
pub enum HeadStage {
    LayerNorm(LayerNorm),
    /// Has the tower's width.
    Norm(Norm),
    /// The mean of each token's patches, times this.
    Mean(f32),
    /// `(x - bias) * scale`.
    Standardize {
        bias: Tensor,
        scale: Tensor,
    },
    Linear(Linear, Option<Activation>),
}

/// How a decoder treats an image's tokens.
#[derive(Clone, Copy, Debug)]
pub struct ImageTokens {
    pub placeholder: TokenId,
    /// Takes the placeholder's place in per-layer embeddings.
    pub padding: TokenId,
    /// The side of a token, in pixels.
    pub side: u32,
    /// How many rows of the hidden size a token's features have.
    pub planes: usize,
    pub sight: ImageSight,
    pub mrope: Option<Mrope>,
}

/// In which layers an image's tokens also see those of the image that follow them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ImageSight {
    #[default]
    Causal,
    WindowLayers,
    AllLayers,
}

impl ImageSight {
    /// Whether they do in a layer with or without a window.
    pub fn is_two_way(self, has_window: bool) -> bool {
        self == Self::AllLayers || (self == Self::WindowLayers && has_window)
    }
}

/// Positions with a time, a row and a column (M-RoPE). An image's tokens share one time, and count
/// rows and columns from there. The text after it goes on from the greatest of them.
#[derive(Clone, Copy, Debug)]
pub struct Mrope {
    /// How many pairs follow each axis. They take turns, and time has those that are left.
    pub sections: [usize; 3],
}

impl Mrope {
    /// The axis that turns a pair.
    pub fn axis(self, pair: usize) -> usize {
        if pair / 3 < self.sections[pair % 3] { pair % 3 } else { 0 }
    }
}
