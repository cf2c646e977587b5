//! How an adapter lies in a slot: an entry for each matrix, and then the chunks of those that it changes.

use baton_core::{AdapterWeights, LowRank};
use baton_model::{Decoder, Linear, Origin, Stride};
use half::{bf16, slice::HalfFloatSliceExt};

use crate::runtime::kernels::lora::LoraEntry;

/// The ranks that the tensor cores take at once.
pub const CHUNK_RANKS: usize = 16;

pub fn chunks(rank: usize) -> usize {
    rank.div_ceil(CHUNK_RANKS)
}

/// About what a slot takes on each of `shards`, which is known before any layer is built.
pub fn slot_bytes(decoder: &Decoder, max_rank: u32, shards: usize, shares_experts: bool) -> usize {
    let bytes = |linear: &Linear| chunk_bytes(linear.inputs(), linear.outputs() / shards);
    let experts = decoder.moes().flat_map(|moe| &moe.experts).filter(|_| shares_experts);
    let left_alone: usize = experts.flat_map(|expert| expert.linears()).map(bytes).sum();
    (decoder.linears().map(bytes).sum::<usize>() - left_alone) * chunks(max_rank as usize)
}

fn chunk_bytes(inputs: usize, outputs: usize) -> usize {
    CHUNK_RANKS * (inputs + outputs.next_multiple_of(8)) * size_of::<bf16>()
}

/// A matrix that adapters may change.
#[derive(Clone)]
pub struct Target {
    pub origin: Option<Origin>,
    pub inputs: usize,
    pub outputs: usize,
}

impl From<&Linear> for Target {
    fn from(linear: &Linear) -> Self {
        Self { origin: linear.origin.clone(), inputs: linear.inputs(), outputs: linear.outputs() }
    }
}

pub struct Layout {
    pub targets: Vec<Target>,
    pub chunks_max: usize,
}

/// Bytes of a slot that are written together. They follow each other with no gaps.
pub enum Block<'a> {
    Entries(Vec<LoraEntry>),
    Chunk { target: &'a Target, update: &'a LowRank, index: usize },
}

impl Layout {
    pub fn new(max_rank: u32) -> Self {
        Self { targets: Vec::new(), chunks_max: chunks(max_rank as usize) }
    }

    fn entry_bytes(&self) -> usize {
        self.targets.len() * size_of::<LoraEntry>()
    }

    fn chunk_sizes(&self) -> impl Iterator<Item = usize> {
        self.targets.iter().map(|target| chunk_bytes(target.inputs, target.outputs))
    }

    /// Where the first chunk starts. Rows then start at whole lines of the cache.
    fn chunks_at(&self) -> usize {
        self.entry_bytes().next_multiple_of(256)
    }

    pub fn slot_bytes(&self) -> usize {
        self.chunks_at() + self.chunks_max * self.chunk_sizes().sum::<usize>()
    }

    pub fn block_bytes_max(&self) -> usize {
        self.chunk_sizes().fold(self.chunks_at(), usize::max)
    }

    pub fn blocks<'a>(&'a self, weights: &'a AdapterWeights) -> Vec<Block<'a>> {
        let mut entries =
            vec![bytemuck::Zeroable::zeroed(); self.chunks_at() / size_of::<LoraEntry>()];
        let (mut blocks, mut offset) = (Vec::new(), self.chunks_at());
        for (target, entry) in self.targets.iter().zip(&mut entries) {
            let update = target.origin.as_ref().and_then(|origin| weights.0.get(&origin.module));
            let Some(update) = update else { continue };
            let count = chunks(update.rank);
            *entry = LoraEntry { offset: offset as u64, chunks: count as u32, scale: update.scale };
            blocks.extend((0..count).map(|index| Block::Chunk { target, update, index }));
            offset += count * chunk_bytes(target.inputs, target.outputs);
        }
        blocks.insert(0, Block::Entries(entries));
        blocks
    }
}

impl Block<'_> {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Entries(entries) => size_of_val(&entries[..]),
            Self::Chunk { target, .. } => chunk_bytes(target.inputs, target.outputs),
        }
    }

    /// `to` has [`Self::bytes`].
    pub fn write(&self, to: &mut [u8]) {
        match *self {
            Self::Entries(ref entries) => to.copy_from_slice(bytemuck::cast_slice(entries)),
            Self::Chunk { target, update, index } => {
                write_chunk(target, update, index, bytemuck::cast_slice_mut(to));
            }
        }
    }
}

fn write_chunk(target: &Target, update: &LowRank, index: usize, to: &mut [bf16]) {
    let origin = target.origin.as_ref().expect("a matrix with an update has an origin");
    let [module_outputs, module_inputs] = origin.shape;
    let (a, b) = to.split_at_mut(CHUNK_RANKS * target.inputs);
    let rows = a.chunks_mut(target.inputs).zip(b.chunks_mut(target.outputs.next_multiple_of(8)));
    for (rank, (a, b)) in (index * CHUNK_RANKS..).zip(rows) {
        if rank >= update.rank {
            a.fill(bf16::ZERO);
            b.fill(bf16::ZERO);
            continue;
        }
        let (b, padding) = b.split_at_mut(target.outputs);
        padding.fill(bf16::ZERO);
        // The update of a transposed matrix is the transpose of A times the transpose of B.
        let (whole, picked) = if origin.is_transposed { (b, a) } else { (a, b) };
        whole.convert_from_f32_slice(&update.a[rank * module_inputs..][..module_inputs]);
        pick(&update.b[rank * module_outputs..][..module_outputs], &origin.strides, picked);
    }
}

fn pick(row: &[f32], strides: &[Stride], mut to: &mut [bf16]) {
    for &Stride { first, step, len } in strides {
        let run = to.split_off_mut(..len).expect("the strides have the matrix's rows");
        if step == 1 {
            run.convert_from_f32_slice(&row[first..][..len]);
        } else {
            let values = row[first..].iter().step_by(step);
            run.iter_mut().zip(values).for_each(|(to, &value)| *to = bf16::from_f32(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first rank of A and of B, in a chunk of a module of 16 outputs and 8 inputs.
    fn first_rank(stride: Stride, is_transposed: bool) -> [Vec<f32>; 2] {
        let origin =
            Origin { module: "m".into(), shape: [16, 8], strides: vec![stride], is_transposed };
        let (inputs, outputs) = if is_transposed { (stride.len, 8) } else { (8, stride.len) };
        let target = Target { origin: Some(origin), inputs, outputs };
        let counting = |from: u8, count| (from..from + count).map(f32::from).collect();
        let update = LowRank { rank: 1, scale: 2.0, a: counting(100, 8), b: counting(1, 16) };
        let weights = AdapterWeights([("m".into(), update)].into());
        let layout = Layout { targets: vec![target], chunks_max: 1 };
        let [Block::Entries(entries), chunk] = &layout.blocks(&weights)[..] else { panic!() };
        assert_eq!(entries[0], LoraEntry { offset: 256, chunks: 1, scale: 2.0 });
        assert_eq!(256 + chunk.bytes(), layout.slot_bytes());
        let mut values = vec![bf16::NAN; chunk.bytes() / 2];
        chunk.write(bytemuck::cast_slice_mut(&mut values));
        let (a, b) = values.split_at(CHUNK_RANKS * inputs);
        assert!(a[8..].iter().chain(&b[8..]).all(|&value| value == bf16::ZERO));
        [a[..8].to_f32_vec(), b[..8].to_f32_vec()]
    }

    #[test]
    fn a_chunk_has_the_rows_of_its_matrix_and_zeros_elsewhere() {
        let counting = |from: u8| Vec::from_iter((from..from + 8).map(f32::from));
        let odd = first_rank(Stride { first: 1, step: 2, len: 3 }, false);
        assert_eq!(odd, [counting(100), vec![2.0, 4.0, 6.0, 0.0, 0.0, 0.0, 0.0, 0.0]]);
        let turned = first_rank(Stride { first: 8, step: 1, len: 8 }, true);
        assert_eq!(turned, [counting(9), counting(100)]);
    }
}
