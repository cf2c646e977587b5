//! Cuts a tile into patches, and gives them their embeddings and positions.

use baton_core::Tile;
use baton_engine::DeviceError;
use baton_model::{Affine, AxialRope, PatchPositions, PixelOrder, Tower};

use crate::{Machine, encoder::Heads, layers::LayerNorm, linear::Matrix, math};

/// As in [`Tower`].
pub(super) struct Patches {
    patch: usize,
    merge: usize,
    pixels: [Affine; 3],
    order: PixelOrder,
    embedding: Matrix,
    norms: Option<[LayerNorm; 2]>,
    positions: Positions,
    rope: Option<AxialRope>,
}

enum Positions {
    Grid { table: Vec<f32>, side: usize },
    Axes { columns: Vec<f32>, rows: Vec<f32> },
}

/// A patch's place in its tile.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    row: usize,
    column: usize,
}

/// For each patch, the cosines and sines of each part of a head that turns within itself.
#[derive(Default)]
pub(super) struct Angles {
    values: Vec<f32>,
    part: usize,
}

impl Patches {
    pub fn new(machine: &mut Machine, tower: &Tower) -> Result<Self, DeviceError> {
        let &Tower { patch, merge, pixels, order, .. } = tower;
        let positions = match &tower.positions {
            PatchPositions::Grid { table, side } => {
                Positions::Grid { table: table.to_f32(), side: *side }
            }
            PatchPositions::Axes { columns, rows } => {
                Positions::Axes { columns: columns.to_f32(), rows: rows.to_f32() }
            }
        };
        let embedding = Matrix::new(machine, &tower.embedding)?;
        let norms = tower.embedding_norms.as_ref().map(|x| x.each_ref().map(LayerNorm::new));
        Ok(Self {
            patch,
            merge,
            pixels,
            order,
            embedding,
            norms,
            positions,
            rope: tower.rope.clone(),
        })
    }

    pub fn per_token(&self) -> usize {
        self.merge * self.merge
    }

    /// Token by token. Pixels beyond the last whole token go unread.
    pub fn cells(&self, tile: &Tile) -> Vec<Cell> {
        let merge = self.merge;
        let [across, down] = [tile.width, tile.height].map(|x| x as usize / (self.patch * merge));
        let cell = |index: usize| {
            let (token, within) = (index / self.per_token(), index % self.per_token());
            Cell {
                row: token / across * merge + within / merge,
                column: token % across * merge + within % merge,
            }
        };
        (0..across * down * self.per_token()).map(cell).collect()
    }

    /// A row for each of `cells`.
    pub fn embed(&self, machine: &mut Machine, tile: &Tile, cells: &[Cell]) -> Vec<f32> {
        let (inputs, patch, area) = (self.embedding.inputs(), self.patch, self.patch * self.patch);
        let (mut values, mut states) = (vec![0.0; cells.len() * inputs], Vec::new());
        machine.pool.for_rows(&mut values, inputs, |index, values| {
            let Cell { row, column } = cells[index];
            for (at, value) in values.iter_mut().enumerate() {
                let (channel, pixel) = match self.order {
                    PixelOrder::Planar { frames } => (at / (frames * area), at % area),
                    PixelOrder::Interleaved => (at % 3, at / 3),
                };
                let (y, x) = (row * patch + pixel / patch, column * patch + pixel % patch);
                let byte = tile.rgb[(y * tile.width as usize + x) * 3 + channel];
                *value = f32::from(byte) * self.pixels[channel].scale + self.pixels[channel].offset;
            }
        });
        self.norms.iter().for_each(|[before, _]| before.apply(machine, &mut values));
        self.embedding.apply(machine, &values, &mut states);
        self.norms.iter().for_each(|[_, after]| after.apply(machine, &mut states));
        let last = cells[cells.len() - 1];
        machine.pool.for_rows(&mut states, self.embedding.outputs(), |index, state| {
            self.positions.add_to(state, cells[index], last);
        });
        states
    }

    pub fn angles(&self, cells: &[Cell]) -> Angles {
        let Some(AxialRope { rope, halves }) = &self.rope else { return Angles::default() };
        let pairs = rope.inv_freq.len();
        let longest = cells.iter().map(|cell| cell.row.max(cell.column)).max().unwrap_or(0);
        let table = rope.table(0..longest + 1);
        let at = |position: usize| table[position * 2 * pairs..][..2 * pairs].split_at(pairs);
        let of_cell = |cell: &Cell| {
            let ((row_cos, row_sin), (column_cos, column_sin)) = (at(cell.row), at(cell.column));
            match halves {
                true => [column_cos, column_sin, row_cos, row_sin],
                false => [row_cos, column_cos, row_sin, column_sin],
            }
        };
        let values = cells.iter().flat_map(of_cell).flatten().copied().collect();
        Angles { values, part: if *halves { 2 * pairs } else { 4 * pairs } }
    }
}

impl Positions {
    /// `last` is the tile's far corner.
    fn add_to(&self, state: &mut [f32], cell: Cell, last: Cell) {
        let width = state.len();
        let mut add = |table: &[f32], row: usize, weight: f32| {
            state.iter_mut().zip(&table[row * width..]).for_each(|(x, y)| *x += y * weight);
        };
        match self {
            Self::Axes { columns, rows } => {
                add(columns, cell.column, 1.0);
                add(rows, cell.row, 1.0);
            }
            Self::Grid { table, side } => {
                let taps = |index: usize, last: usize| {
                    let at = (index * (side - 1)) as f32 / last.max(1) as f32;
                    [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
                };
                for (row, down) in taps(cell.row, last.row) {
                    for (column, across) in taps(cell.column, last.column) {
                        add(table, row * side + column, down * across);
                    }
                }
            }
        }
    }
}

impl Angles {
    /// Turns the queries and keys of `qkv`, if the tower has RoPE.
    pub fn rotate(&self, machine: &mut Machine, Heads { count, dim, .. }: Heads, qkv: &mut [f32]) {
        if self.values.is_empty() {
            return;
        }
        machine.pool.for_rows(qkv, 3 * count * dim, |patch, row| {
            let angles = self.values[patch * dim..][..dim].chunks_exact(self.part).cycle();
            for (part, angles) in row[..2 * count * dim].chunks_exact_mut(self.part).zip(angles) {
                math::rotate(part, angles);
            }
        });
    }
}
