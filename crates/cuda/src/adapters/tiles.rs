//! Gathers the rows that have the same adapter into tiles, so that its weights are read once for each.

use baton_core::{AdapterLimits, AdapterSlot};

use crate::{
    error::Result,
    runtime::{
        Address, Kernel, Launch, Loader, Region, Scratch, Source, Stream,
        kernels::{
            NONE,
            lora::{LoraTile, LoraTiles},
            lora_sort,
        },
    },
};

/// The rows of a tile, in a pass with few rows and in any other.
pub const TILE_ROWS: [usize; 2] = [8, 32];
const FEW_ROWS_MAX: usize = 256;

/// An index into [`TILE_ROWS`].
pub fn size_class(pass_rows: usize) -> usize {
    usize::from(pass_rows > FEW_ROWS_MAX)
}

/// Each adapter, and the lack of one, may have a tile that is not full.
pub fn count_max(rows: usize, limits: AdapterLimits) -> usize {
    rows.min(rows / TILE_ROWS[size_class(rows)] + limits.slots as usize + 1)
}

/// For a pass of up to `rows`.
pub fn list_bytes(rows: usize, limits: AdapterLimits) -> usize {
    bytes_of(count_max(rows, limits).max(count_max(rows.min(FEW_ROWS_MAX), limits)))
}

fn bytes_of(tiles: usize) -> usize {
    size_of::<LoraTiles>() + tiles * size_of::<LoraTile>()
}

/// Appends the list for a pass of `pass_rows`, whose real rows have these `adapters`. `chunks` is the most
/// that any of those has.
pub fn encode(
    adapters: impl Iterator<Item = Option<AdapterSlot>>,
    chunks: usize,
    pass_rows: usize,
    words: &mut Vec<u32>,
) {
    let mut rows = Vec::from_iter(adapters.map(|slot| slot.map_or(NONE, |slot| slot.0)).zip(0..));
    rows.sort();
    let of_one_slot = rows.chunk_by(|one, next| one.0 == next.0);
    let tiles = of_one_slot.flat_map(|rows| rows.chunks(TILE_ROWS[size_class(pass_rows)]));
    let (count, chunks) = (tiles.clone().count() as u32, chunks as u32);
    let header = LoraTiles { count, chunks, rows: rows.len() as u32, unused: 0 };
    words.extend_from_slice(bytemuck::cast_slice(&[header]));
    for members in tiles {
        let (slot, count) = (members[0].0, members.len() as u32);
        let mut tile = LoraTile { slot, count, ..bytemuck::Zeroable::zeroed() };
        tile.rows.iter_mut().zip(members).for_each(|(to, &(_, row))| *to = row);
        words.extend_from_slice(bytemuck::cast_slice(&[tile]));
    }
}

/// The tiles of one matmul's rows.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub(super) list: Address,
    pub(super) count_max: usize,
    pub(super) size_class: usize,
    /// For each row, the row of the input that it reads, if that is not its own.
    pub(super) sources: Option<Address>,
}

/// Lists the tiles of the experts' rows, which only the device knows.
pub struct ExpertTiles {
    experts: usize,
    top_k: usize,
    list: Region,
    keys: Region,
    sources: Region,
    kernel: Kernel,
}

impl ExpertTiles {
    pub fn new(
        loader: &Loader,
        scratch: &mut Scratch,
        [experts, top_k]: [usize; 2],
        tokens: usize,
    ) -> Self {
        let rows = tokens * top_k;
        Self {
            experts,
            top_k,
            list: scratch.activations("adapter tiles of experts", bytes_of(rows)),
            keys: scratch.activations("adapter keys", 4 * rows),
            sources: scratch.activations("adapter sources", 4 * rows),
            kernel: loader.overlapping(Source::new(lora_sort::FILE)),
        }
    }

    /// Follows the sorting of the `choices` that the tokens have made.
    pub fn list(&self, stream: &Stream, of_tokens: Tiles, choices: Address) -> Result<()> {
        let args = lora_sort::Args {
            of_tokens: of_tokens.list,
            choices,
            tiles: self.list.address(),
            keys: self.keys.address(),
            sources: self.sources.address(),
            experts: self.experts as u32,
            top_k: self.top_k as u32,
            tile_rows: TILE_ROWS[of_tokens.size_class] as u32,
        };
        self.kernel.launch(stream, Launch::new(1, 1024), &args)
    }

    /// For a matmul whose input has a row for each of the `tokens`, or else one for each of their choices.
    pub fn tiles(&self, tokens: usize, reads_tokens: bool) -> Tiles {
        Tiles {
            list: self.list.address(),
            count_max: tokens * self.top_k,
            size_class: size_class(tokens),
            sources: reads_tokens.then(|| self.sources.address()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_in_one_tile_of_its_adapter_and_the_list_fits() {
        let limits = AdapterLimits { slots: 5, max_rank: 16 };
        for (rows, period) in [(0, 1), (3, 6), (9, 1), (256, 6), (257, 6), (1000, 2)] {
            let adapter = |row: u32| (row % period).checked_sub(1).map(AdapterSlot);
            let mut words = Vec::new();
            encode((0..rows).map(adapter), 1, rows as usize, &mut words);
            assert!(4 * words.len() <= list_bytes(rows as usize, limits));
            let tiles = bytemuck::cast_slice(&words[4..]).chunks(size_of::<LoraTile>());
            let tiles: Vec<LoraTile> = tiles.map(bytemuck::pod_read_unaligned).collect();
            assert_eq!([words[0], words[2]], [tiles.len() as u32, rows]);
            let mut listed = Vec::new();
            for LoraTile { slot, count, rows: members, .. } in tiles {
                assert!(count as usize <= TILE_ROWS[size_class(rows as usize)]);
                let members = &members[..count as usize];
                assert!(members.iter().all(|&row| adapter(row).map_or(NONE, |it| it.0) == slot));
                listed.extend_from_slice(members);
            }
            listed.sort();
            assert_eq!(listed, Vec::from_iter(0..rows));
        }
    }
}
