//! A vision tower. It has a stream and memory of its own, and encodes one tile at a time beside the steps.

mod branches;
mod head;
mod patches;
mod rows;
mod support;
mod turns;

use std::{
    cell::LazyCell,
    mem,
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use baton_core::{ImageFeatures, ImageSupport, Tile};
use baton_engine::{DeviceError, EncodingSignals, ImageEncoder};
use baton_model::{TowerLayers, TowerSection, Vision};

pub use self::support::{least_bytes, vision_of};
use self::{branches::Branch, head::Head, patches::Patches, rows::RowCopier, turns::Turns};
use crate::{
    encoder::{Blocks, Pass, Sequences},
    error::Result,
    layers::Builder,
    linear::Gemm,
    runtime::{Loader, Region, Stream},
    step::Limits,
};

pub struct Tower {
    support: ImageSupport,
    network: Mutex<TowerNetwork>,
}

struct TowerNetwork {
    stream: Stream,
    gemm: Arc<Gemm>,
    sequences: Sequences,
    patches: Patches,
    sections: Vec<(Layers, Head)>,
    copier: RowCopier,
    /// A row for each patch.
    states: Region,
    /// `[tokens, sections, width]`.
    features: Region,
    /// The decoder's hidden size.
    width: usize,
}

enum Layers {
    Blocks(Blocks),
    Branches(Vec<Branch>),
}

impl Tower {
    /// For a `vision` from [`vision_of`], and a decoder of this `width` and `context`.
    pub fn new(
        loader: &Loader,
        vision: &Vision,
        [width, context]: [usize; 2],
        deterministic: bool,
    ) -> Result<Self> {
        let (spec, stream) = (&vision.tower, Stream::new(&loader.gpu)?);
        let (allocated, hidden) = (loader.gpu.allocated(), spec.embedding.outputs());
        let tokens_max = support::tokens_max(vision, loader.kernel_set, context);
        let rows_max = tokens_max * spec.merge * spec.merge;
        let mut builder = Builder::new(loader, &stream, Limits::plain(1, rows_max, 0, 0), hidden);
        let patches = Patches::new(&mut builder, spec, tokens_max)?;
        let section = |TowerSection { layers, head }: &TowerSection| {
            let layers = match layers {
                TowerLayers::Encoder(blocks) => Layers::Blocks(Blocks::new(&mut builder, blocks)?),
                TowerLayers::Branches(branches) => {
                    let branches = branches.iter().map(|branch| Branch::new(&mut builder, branch));
                    Layers::Branches(branches.collect::<Result<_>>()?)
                }
            };
            Ok((layers, Head::new(&mut builder, head, spec.merge * spec.merge)?))
        };
        let sections: Vec<_> = spec.sections.iter().map(section).collect::<Result<_>>()?;
        let states = builder.rows(rows::STATES, hidden);
        let features =
            builder.scratch.activations("features", 2 * tokens_max * sections.len() * width);
        let (copier, sequences) =
            (RowCopier::new(loader), Sequences::new(&loader.gpu, rows_max, 1)?);
        let (gemm, _) = builder.finish(deterministic)?;
        stream.wait()?;
        // New weights take the memory of the old ones.
        let taken_mib = loader.gpu.allocated().saturating_sub(allocated).div_ceil(1 << 20);
        if taken_mib > 0 {
            tracing::info!(
                "the vision tower takes {taken_mib} MiB on the GPU, with room for tiles of {tokens_max} tokens; \
                 --language-model-only leaves it out"
            );
        }
        let network = TowerNetwork {
            stream,
            gemm,
            sequences,
            patches,
            sections,
            copier,
            states,
            features,
            width,
        };
        Ok(Self { support: vision.support(), network: network.into() })
    }
}

impl ImageEncoder for Tower {
    fn support(&self) -> ImageSupport {
        self.support
    }

    fn encode(
        &self,
        tiles: &[Tile],
        signals: &EncodingSignals,
    ) -> Result<Option<ImageFeatures>, DeviceError> {
        let network = &mut *self.network.lock().unwrap_or_else(PoisonError::into_inner);
        network.stream.gpu().bind()?;
        Ok(network.encode(tiles, signals)?.map(|values| ImageFeatures::Bf16(values.into())))
    }
}

impl TowerNetwork {
    /// The stream is idle when it returns.
    fn encode(&mut self, tiles: &[Tile], signals: &EncodingSignals) -> Result<Option<Vec<u16>>> {
        let row = self.sections.len() * self.width;
        let sizes = tiles.iter().map(|tile| Ok(self.patches.count(tile)?.0 * row));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        let mut turns = Turns::new(self.stream.gpu(), signals)?;
        thread::scope(|scope| {
            // Faulting this memory in takes milliseconds, so it is done while the GPU works.
            let room = scope.spawn(|| vec![u16::MAX; sizes.iter().sum()]);
            let mut room = LazyCell::new(|| room.join().expect("filling a vector does not panic"));
            let mut start = 0;
            for (tile, size) in tiles.iter().zip(&sizes) {
                if !self.run(tile, &mut turns)? {
                    return Ok(None);
                }
                self.features.buffer().read_into(&self.stream, 0, &mut room[start..][..*size])?;
                start += size;
            }
            Ok(Some(mem::take(&mut *room)))
        })
    }

    /// Fills `features`, unless it is cancelled, and says whether it did.
    fn run(&mut self, tile: &Tile, turns: &mut Turns) -> Result<bool> {
        let Self { stream, gemm, sequences, patches, sections, copier, width, .. } = self;
        let (tokens, rows) = patches.count(tile)?;
        sequences.send(stream, &[rows])?;
        let (pass, states) = (&Pass { stream, gemm, sequences }, self.states.address());
        patches.embed(pass, tile, states)?;
        let rotate = patches.rotation(pass);
        let rotate = rotate.as_ref().map(|rotate| rotate as _);
        let stride = sections.len() * *width;
        for (plane, (layers, head)) in sections.iter().enumerate() {
            let count = match layers {
                Layers::Blocks(blocks) => blocks.count(),
                Layers::Branches(branches) => branches.len(),
            };
            for index in 0..count {
                match layers {
                    Layers::Blocks(blocks) => blocks.run_one(pass, index, states, rotate)?,
                    Layers::Branches(branches) => branches[index].run(pass, states, rotate)?,
                }
                if !turns.may_go_on(stream)? {
                    return Ok(false);
                }
            }
            let out = self.features.address().offset(2 * plane * *width);
            copier.spread(stream, [tokens, *width], head.run(pass)?, out, stride)?;
        }
        stream.wait().map(|()| true)
    }
}
