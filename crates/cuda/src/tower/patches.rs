//! Cuts a tile into patches, and gives them their embeddings and positions.

use baton_core::Tile;
use baton_model::{self as model, Affine, PatchPositions, PixelOrder, Tensor};

use super::rows::SPARE;
use crate::{
    CudaError,
    encoder::{Dense, Pass, Qkv, RowNorm},
    error::Result,
    layers::Builder,
    runtime::{
        Address, Buffer, Kernel, Launch, Region, Source,
        kernels::{cut_patches, patches::PatchGrid, place_patches, turn_patches},
    },
};

pub struct Patches {
    /// The side of a patch in pixels, and that of a token in patches.
    side: usize,
    merge: usize,
    tokens_max: usize,
    pixels: [Affine; 3],
    order: PixelOrder,
    /// The values of a patch, without padding.
    inputs: usize,
    /// A gain, a bias and an epsilon. The inputs have any width, so the kernel that cuts them applies it.
    input_norm: Option<([Buffer; 2], f32)>,
    embedding: Dense,
    output_norm: Option<RowNorm>,
    positions: Positions,
    rotary: Rotary,
    rgb: Region,
    values: Region,
    cut: Kernel,
    place: Kernel,
}

/// As `place_patches.cu` reads them.
struct Positions {
    table: Buffer,
    side: usize,
    is_stretched: bool,
}

struct Rotary {
    /// Of one axis; none in a tower without RoPE.
    pairs: usize,
    halves: bool,
    inv_freq: Buffer,
    turns: Region,
    kernel: Kernel,
}

impl Patches {
    pub fn new(builder: &mut Builder, tower: &model::Tower, tokens_max: usize) -> Result<Self> {
        let (loader, stream) = (builder.loader, builder.stream);
        let &model::Tower { patch: side, merge, pixels, order, .. } = tower;
        let upload = |tensor: &Tensor| Buffer::holding(stream, &tensor.to_f32());
        let (input_norm, output_norm) = match &tower.embedding_norms {
            Some([before, after]) => (
                Some(([upload(&before.weight)?, upload(&before.bias)?], before.eps)),
                Some(RowNorm::layer(builder, after)?),
            ),
            None => (None, None),
        };
        let positions = match &tower.positions {
            PatchPositions::Grid { table, side } => {
                Positions { table: upload(table)?, side: *side, is_stretched: true }
            }
            PatchPositions::Axes { columns, rows } => Positions {
                table: Buffer::holding(stream, &[columns.to_f32(), rows.to_f32()].concat())?,
                side: columns.shape()[0],
                is_stretched: false,
            },
        };
        let inv_freq = tower.rope.as_ref().map_or(&[][..], |axial| &axial.rope.inv_freq);
        let turns_bytes = builder.limits.tokens * 4 * size_of_val(inv_freq);
        let rotary = Rotary {
            pairs: inv_freq.len(),
            halves: tower.rope.as_ref().is_some_and(|axial| axial.halves),
            inv_freq: Buffer::holding(stream, inv_freq)?,
            turns: builder.scratch.activations("turns", turns_bytes),
            kernel: loader.overlapping(Source::new(turn_patches::FILE)),
        };
        let embedding = Dense::new(builder, &tower.embedding, None)?;
        // A square tile may have pixels beyond its last whole token.
        let pixels_max = ((tokens_max.isqrt() + 1) * side * merge).pow(2);
        Ok(Self {
            side,
            merge,
            tokens_max,
            pixels,
            order,
            inputs: tower.embedding.inputs(),
            rgb: builder.scratch.activations(SPARE[1], 3 * pixels_max),
            values: builder.rows(SPARE[0], embedding.inputs()),
            input_norm,
            embedding,
            output_norm,
            positions,
            rotary,
            cut: loader.ordered(Source::new(cut_patches::FILE)),
            place: loader.overlapping(Source::new(place_patches::FILE)),
        })
    }

    fn grid(&self, tile: &Tile) -> PatchGrid {
        let (side, merge) = (self.side as u32, self.merge as u32);
        let [columns, rows] = [tile.width, tile.height].map(|x| x / (side * merge) * merge);
        PatchGrid { columns, rows, merge }
    }

    /// A tile's tokens and patches, if the tower has room for it.
    pub fn count(&self, tile: &Tile) -> Result<(usize, usize)> {
        let PatchGrid { columns, rows, .. } = self.grid(tile);
        let patches = columns as usize * rows as usize;
        let tokens = patches / (self.merge * self.merge);
        if !(1..=self.tokens_max).contains(&tokens) || tile.rgb.len() > self.rgb.buffer().bytes() {
            return Err(CudaError::Plan("a tile has no size that the processor makes"));
        }
        Ok((tokens, patches))
    }

    /// Fills the `states` of a pass over the tile's patches.
    pub fn embed(&self, pass: &Pass, tile: &Tile, states: Address) -> Result<()> {
        let (stream, patches, grid) = (pass.stream, pass.sequences.rows(), self.grid(tile));
        self.rgb.buffer().write(stream, &tile.rgb)?;
        let norm = self.input_norm.as_ref();
        let [gain, bias] = [0, 1].map(|index| norm.map(|(both, _)| both[index].address()));
        let args = cut_patches::Args {
            rgb: self.rgb.address(),
            gain,
            bias,
            out: self.values.address(),
            grid,
            width: tile.width,
            side: self.side as u32,
            frames: if let PixelOrder::Planar { frames } = self.order { frames as u32 } else { 0 },
            inputs: self.inputs as u32,
            stride: self.embedding.inputs() as u32,
            scales: self.pixels.map(|channel| channel.scale),
            offsets: self.pixels.map(|channel| channel.offset),
            epsilon: norm.map_or(0.0, |&(_, epsilon)| epsilon),
        };
        self.cut.launch(stream, Launch::new(patches, 128), &args)?;
        self.embedding.run(pass, patches, self.values.address(), states)?;
        self.output_norm.iter().try_for_each(|norm| norm.run(stream, patches, states, states))?;
        let args = place_patches::Args {
            states,
            table: self.positions.table.address(),
            inv_freq: self.rotary.inv_freq.address(),
            turns: self.rotary.turns.address(),
            grid,
            hidden: self.embedding.outputs() as u32,
            side: self.positions.side as u32,
            pairs: self.rotary.pairs as u32,
            is_stretched: self.positions.is_stretched,
            columns_first: self.rotary.halves,
        };
        self.place.launch(stream, Launch::new(patches, 128), &args)
    }

    /// What turns the queries and keys of the tile that was embedded last, if the tower has RoPE.
    pub fn rotation<'a>(&'a self, pass: &'a Pass) -> Option<impl Fn(Qkv) -> Result<()> + 'a> {
        let Rotary { pairs, halves, turns, kernel, .. } = &self.rotary;
        let rotate = move |Qkv { values, bias, heads }| {
            let patches = pass.sequences.rows();
            let args = turn_patches::Args {
                qkv: values,
                bias,
                turns: turns.address(),
                patches: patches as u32,
                heads: heads.count as u32,
                dim: heads.dim as u32,
                gap: (if *halves { *pairs } else { 2 * pairs }) as u32,
            };
            kernel.launch(pass.stream, Launch::covering(patches * heads.width() / 4, 256), &args)
        };
        (*pairs > 0).then_some(rotate)
    }
}
