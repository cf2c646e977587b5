use baton_core::PAGE_TOKENS;
use float8::F8E4M3;
use half::{bf16, f16};
use rayon::prelude::*;

use super::{poisoned, relative_error, rig};
use crate::{
    driver::Buffer,
    kernels::Shape,
    rig::{BareAttention, Rig, noise, row},
    step::Limits,
};

/// Three segments, the last of which ends inside a page.
const LENGTH: usize = 2203;
const PAGES: usize = LENGTH.div_ceil(PAGE_TOKENS);

/// One sequence, whose pages lie backwards in the odd places of a pool that is otherwise NaN.
struct Sequence {
    shape: Shape,
    /// `[LENGTH, heads, head_dim]`, and the others with `kv_heads`.
    queries: Vec<bf16>,
    keys: Vec<bf16>,
    values: Vec<bf16>,
}

fn page_of(index: usize) -> usize {
    2 * (PAGES - index) - 1
}

fn to_fp8(x: bf16) -> F8E4M3 {
    F8E4M3::from_f32(x.to_f32())
}

impl Sequence {
    fn new(shape: Shape) -> Self {
        let make = |seed, heads, scale| noise(seed, LENGTH * heads * shape.head_dim, scale);
        let stored = |x| if shape.fp8_kv { bf16::from_f32(to_fp8(x).to_f32()) } else { x };
        let [keys, values] =
            [2, 3].map(|seed| make(seed, shape.kv_heads, 1.0).into_iter().map(stored).collect());
        Self { shape, queries: make(1, shape.heads, 2.0), keys, values }
    }

    fn head<'a>(&self, of: &'a [bf16], heads: usize, position: usize, head: usize) -> &'a [bf16] {
        &of[(position * heads + head) * self.shape.head_dim..][..self.shape.head_dim]
    }

    /// As `kv.cuh` describes it, with the last page's unwritten values cleared.
    fn pool(&self) -> Vec<u8> {
        let (kv_heads, dims) = (self.shape.kv_heads, self.shape.padded_dim());
        let mut pool = vec![bf16::NAN; 2 * PAGES * kv_heads * 2 * PAGE_TOKENS * dims];
        for (half, (source, end)) in
            [(&self.keys, LENGTH), (&self.values, PAGES * PAGE_TOKENS)].into_iter().enumerate()
        {
            for (position, head) in (0..end).flat_map(|p| (0..kv_heads).map(move |h| (p, h))) {
                let real = if position < LENGTH {
                    self.head(source, kv_heads, position, head)
                } else {
                    &[]
                };
                let block = (page_of(position / PAGE_TOKENS) * kv_heads + head) * 2 + half;
                let token = position % PAGE_TOKENS;
                for dim in 0..dims {
                    let atom = token / 8 * (dims / 64) + dim / 64;
                    let within = token % 8 * 64 + ((dim / 8) ^ token) % 8 * 8 + dim % 8;
                    pool[block * PAGE_TOKENS * dims + atom * 512 + within] =
                        real.get(dim).copied().unwrap_or_default();
                }
            }
        }
        match self.shape.fp8_kv {
            true => pool.into_iter().map(|x| to_fp8(x).to_bits()).collect(),
            false => bytemuck::cast_slice(&pool).to_vec(),
        }
    }

    fn reference(&self, position: usize, head: usize, window: Option<u32>) -> Vec<f64> {
        let Shape { heads, kv_heads, head_dim, .. } = self.shape;
        let (query, kv_head) =
            (self.head(&self.queries, heads, position, head), head / (heads / kv_heads));
        let (mut out, mut total) = (vec![0.0; head_dim], 0.0);
        for seen in (position + 1).saturating_sub(window.unwrap_or(u32::MAX) as usize)..=position {
            let [key, value] =
                [&self.keys, &self.values].map(|of| self.head(of, kv_heads, seen, kv_head));
            let score: f64 = query.iter().zip(key).map(|(q, k)| q.to_f64() * k.to_f64()).sum();
            let weight = (score / (head_dim as f64).sqrt()).exp();
            total += weight;
            out.iter_mut().zip(value).for_each(|(out, v)| *out += weight * v.to_f64());
        }
        out.into_iter().map(|sum| sum / total).collect()
    }
}

fn check(rig: &Rig, shape: Shape) {
    let (stream, sequence) = (&rig.stream, Sequence::new(shape));
    let limits = Limits::plain(256, LENGTH, PAGES, 256);
    let attention = BareAttention::new(rig, shape, &limits).unwrap();
    let pool = Buffer::holding(stream, &sequence.pool()).unwrap();
    let width = shape.heads * shape.head_dim;
    let padding = vec![bf16::ZERO; shape.padded_dim() - shape.head_dim];

    // Rows are (start, tokens).
    let run = |rows: &[(usize, usize)], window| {
        let table = |end: usize| (0..end.div_ceil(PAGE_TOKENS)).map(page_of);
        let plan = rows
            .iter()
            .enumerate()
            .map(|(slot, &(start, n))| row(slot, start, n, table(start + n)));
        attention.set_rows(stream, plan.collect()).unwrap();
        let queries = select(&sequence.queries, width, rows);
        let padded = queries.chunks(shape.head_dim).flat_map(|x| [x, &padding].concat());
        let bits =
            |x: bf16| if shape.fp8_kv { f16::from_f32(x.into()).to_bits() } else { x.to_bits() };
        let padded: Vec<_> = padded.map(bits).collect();
        let (padded, out) =
            (Buffer::holding(stream, &padded).unwrap(), poisoned(rig, queries.len() * 2));
        attention.run(stream, &padded, pool.address(), &out, window).unwrap();
        out.read::<bf16>(stream, 0, queries.len()).unwrap()
    };

    for window in [None, Some(200), Some(1100)] {
        let whole = run(&[(0, LENGTH)], window);
        whole.par_chunks(shape.head_dim).enumerate().step_by(5).for_each(|(index, got)| {
            let (position, head) = (index / shape.heads, index % shape.heads);
            let want = sequence.reference(position, head, window);
            let error = relative_error(got.iter().map(|x| x.to_f32()), &want);
            assert!(
                error < 1e-2,
                "{shape:?} {window:?}: position {position}, head {head} is off by {error}"
            );
        });

        let edges = [0, 15, 16, 127, 128, 1023, 1024, 2047, 2048, LENGTH - 1];
        let mut steps: Vec<_> = edges.map(|position| vec![(position, 1)]).into();
        steps.push((0..256).map(|i| (LENGTH - 1 - 8 * i, 1)).collect());
        steps.push(vec![(1000, 77), (2100, 1), (3, 2), (1077, LENGTH - 1077)]);
        steps.push(vec![(2030, 41)]);
        for rows in steps {
            let same = run(&rows, window) == select(&whole, width, &rows);
            assert!(same, "{shape:?} {window:?}: rows from {:?} differ from one prefill", rows[0]);
        }
    }
}

fn select(by_position: &[bf16], width: usize, rows: &[(usize, usize)]) -> Vec<bf16> {
    rows.iter()
        .flat_map(|&(start, n)| &by_position[start * width..][..n * width])
        .copied()
        .collect()
}

fn check_shapes(rig: &Rig, fp8_kv: bool) {
    for (heads, kv_heads, head_dim) in [(32, 8, 128), (9, 3, 64), (7, 1, 96), (2, 2, 16)] {
        check(rig, Shape { hidden: 64, heads, kv_heads, head_dim, fp8_kv });
    }
}

#[test]
fn attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(false), false);
}

#[test]
fn fp8_attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(false), true);
}

#[test]
fn portable_attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(true), false);
}
