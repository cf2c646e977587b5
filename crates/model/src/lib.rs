//! Turns a Hugging Face folder into a decoder or an encoder: a list of blocks over the checkpoint's tensors.
//! Invariant: a family only builds blocks; nothing outside this crate branches on its name.

mod adapter;
mod baseline;
mod blocks;
mod checkpoint;
mod config;
mod draft;
mod encoder_model;
mod error;
mod families;
pub mod files;
mod generation;
mod model;
mod overrides;
mod pooling;
mod quant;
mod rope;
mod split;
mod text_files;
mod tiktoken;
mod vision;

pub use adapter::{AdapterTargets, Origin, Stride};
pub use baseline::Baseline;
pub use baton_vision::ImageProcessor;
pub use blocks::{
    Activation, Attention, Block, Bottleneck, Branch, Convolution, Decoder, Embedding,
    ExpertGroups, Head, HeadNorm, Indexer, KeyChoice, KeysValues, KvScales, Latent, LayerNorm,
    Linear, Mlp, Moe, Norm, Op, Pairing, PerLayerEmbedding, PerLayerGate, QueryScaling, Recurrent,
    Router, Rule, Scoring, SharedExpert, StackedWeight, Weight,
};
pub use blocks::{
    Affine, AxialRope, Clamp, ClampedBranch, HeadStage, ImageSight, ImageTokens, Mrope,
    PatchPositions, PixelOrder, Tower, TowerLayers, TowerSection,
};
pub use blocks::{Encoder, EncoderBlock, Numbering, Pooler, Pooling, TextEncoder};
pub use checkpoint::{
    DType, MappedFiles, SentTensor, Tensor, Tensors, TransposedWeight, WeightFiles,
};
pub use draft::{DraftModel, InputJoin, StateInput};
pub use encoder_model::{AnyModel, EncoderModel};
pub use error::ModelError;
pub use generation::GenerationDefaults;
pub use model::Model;
pub use overrides::Overrides;
pub use pooling::{PairFormat, PoolerConfig, PoolingOverrides, Task};
pub use quant::{Fp8Weight, PackedFormat, PackedWeight, QuantMethod, ScaleType, minifloat};
pub use rope::Rope;
pub use split::Columns;
pub use text_files::TextFiles;
pub use vision::{ImageSlots, PlaceholderRun, StepImages, TokenPlace, Vision};

type Result<T, E = ModelError> = std::result::Result<T, E>;
