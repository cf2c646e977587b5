//! The kernels of latent and sparse attention, without a model.

use baton_core::{PAGE_TOKENS, Row, RowInput};
use half::bf16;
use rayon::prelude::*;

use super::{poisoned, relative_error, rig};
use crate::{
    layers::latent::{HeadGemm, HeadProduct, Heads, IndexShape, LatentShape, Pages, Scoring},
    rig::{Rig, latent::BareLatent, noise, random_bytes, row},
    runtime::Buffer,
    step::Limits,
};

/// Three segments, the last of which ends inside a page.
const LENGTH: usize = 2203;
const PAGES: usize = LENGTH.div_ceil(PAGE_TOKENS);
/// Heads and positions take their queries from this many.
const QUERIES: usize = 1021;

/// A sequence's pages lie backwards in the odd places of a pool that is otherwise NaN.
fn page_of(index: usize) -> usize {
    2 * (PAGES - index) - 1
}

fn entry_of(position: usize) -> u32 {
    (page_of(position / PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS) as u32
}

/// Rows are (start, tokens), and each has the same sequence.
fn plan(rows: &[(usize, usize)]) -> Vec<Row> {
    let chunk = |(slot, &(start, n))| row(slot, start, n, (0..PAGES).map(page_of));
    rows.iter().enumerate().map(chunk).collect()
}

fn positions(rows: &[(usize, usize)]) -> impl Iterator<Item = usize> {
    rows.iter().flat_map(|&(start, tokens)| start..start + tokens)
}

fn limits() -> Limits {
    Limits::plain(256, LENGTH, 2 * PAGES, 256)
}

struct Sequence {
    shape: LatentShape,
    queries: Vec<bf16>,
    entries: Vec<bf16>,
}

impl Sequence {
    /// Some entries are large, so that peaks move within a segment.
    fn new(shape: LatentShape) -> Self {
        let mut entries = noise(2, LENGTH * shape.query_dim(), 1.0);
        for entry in entries.chunks_mut(shape.query_dim()).skip(200).step_by(333) {
            entry.iter_mut().for_each(|x| *x *= bf16::from_f32(4.0));
        }
        Self { shape, queries: noise(1, QUERIES * shape.query_dim(), 2.0), entries }
    }

    fn query(&self, position: usize, head: usize) -> &[bf16] {
        let width = self.shape.query_dim();
        &self.queries[(position * 131 + head) % QUERIES * width..][..width]
    }

    fn entry(&self, position: usize) -> &[bf16] {
        &self.entries[position * self.shape.query_dim()..][..self.shape.query_dim()]
    }

    /// The positions that a token reads. Sparse attention's are spread evenly.
    fn seen(&self, position: usize) -> impl Iterator<Item = usize> + use<> {
        let keys = self.shape.keys_at(position);
        (1..=keys).map(move |key| key * (position + 1) / keys - 1)
    }

    /// As `entries.cuh` describes it, with the last page's unwritten entries cleared.
    fn pool(&self) -> Vec<bf16> {
        let (latent_dim, padded) = (self.shape.latent_dim, self.shape.padded_latent());
        let page_values = self.shape.page_bytes() / 2;
        let mut pool = vec![bf16::NAN; 2 * PAGES * page_values];
        (0..PAGES)
            .for_each(|index| pool[page_of(index) * page_values..][..page_values].fill(bf16::ZERO));
        for position in 0..LENGTH {
            let (page, token) = (page_of(position / PAGE_TOKENS), position % PAGE_TOKENS);
            for (dim, &value) in self.entry(position).iter().enumerate() {
                let at = match dim.checked_sub(latent_dim) {
                    Some(rotary) => padded + rotary,
                    None => dim / 32 * 32 + dim / 2 % 4 * 8 + dim / 8 % 4 * 2 + dim % 2,
                };
                let within = at / 64 * 512 + token % 8 * 64 + ((at / 8) ^ token) % 8 * 8 + at % 8;
                pool[page * page_values + token / 8 * page_values / 2 + within] = value;
            }
        }
        pool
    }

    fn reference(&self, position: usize, head: usize) -> Vec<f64> {
        let query = self.query(position, head);
        let (mut out, mut total) = (vec![0.0; self.shape.latent_dim], 0.0);
        for entry in self.seen(position).map(|seen| self.entry(seen)) {
            let score: f64 = query.iter().zip(entry).map(|(q, k)| q.to_f64() * k.to_f64()).sum();
            let weight = (score / (query.len() as f64).sqrt()).exp();
            total += weight;
            out.iter_mut().zip(entry).for_each(|(out, value)| *out += weight * value.to_f64());
        }
        out.into_iter().map(|sum| sum / total).collect()
    }
}

/// A layer with the first of the sequence's heads.
struct Layer<'a> {
    rig: &'a Rig,
    sequence: &'a Sequence,
    shape: LatentShape,
    pool: &'a Buffer,
    latent: BareLatent,
}

impl Layer<'_> {
    /// Each token's outputs, as bits, laid out like its queries.
    fn chunks(&mut self, rows: &[(usize, usize)]) -> Vec<u16> {
        self.latent.set_rows(&self.rig.stream, plan(rows)).unwrap();
        self.attend(rows)
    }

    /// Decodes at `position`, of which the planner knows only that it is at most `position_max`.
    fn pending(&mut self, position: usize, position_max: usize) -> Vec<u16> {
        self.latent.set_rows(&self.rig.stream, plan(&[(position - 1, 1)])).unwrap();
        let input = RowInput::Pending { position_max: position_max as u32 };
        self.latent
            .set_rows(&self.rig.stream, vec![Row { input, ..row(0, position, 1, []) }])
            .unwrap();
        self.attend(&[(position, 1)])
    }

    fn attend(&self, rows: &[(usize, usize)]) -> Vec<u16> {
        let (Self { sequence, shape, .. }, stream) = (self, &self.rig.stream);
        let heads = |position| (0..shape.heads).map(move |head| sequence.query(position, head));
        let queries = positions(rows).flat_map(heads).collect::<Vec<_>>().concat();
        let buffer = Buffer::holding(stream, &queries).unwrap();
        let chosen = shape.top_k.map(|top_k| {
            let list = |at| sequence.seen(at).map(entry_of).chain([0].repeat(top_k)).take(top_k);
            Buffer::holding(stream, &positions(rows).flat_map(list).collect::<Vec<_>>()).unwrap()
        });
        let pages = Pages { first: self.pool.address(), stride: shape.page_bytes() };
        let chosen_at = chosen.as_ref().map(Buffer::address);
        self.latent.attend(stream, pages, chosen_at, [buffer.address(); 2]).unwrap();
        buffer.read(stream, 0, queries.len()).unwrap()
    }
}

const EDGES: [usize; 12] = [15, 16, 63, 64, 300, 1023, 1024, 1087, 1088, 2047, 2048, LENGTH - 1];

fn steps() -> Vec<Vec<(usize, usize)>> {
    let mut steps: Vec<_> = EDGES.map(|position| vec![(position, 1)]).into();
    steps.push(vec![(0, 1)]);
    for rows in [8, 64, 150] {
        steps.push((0..rows).map(|i| (LENGTH - 1 - 2048 / rows * i, 1)).collect());
    }
    steps.push(vec![(1000, 77), (2100, 1), (3, 2), (1900, LENGTH - 1900)]);
    steps.push((0..100).map(|i| (LENGTH - 10 - 20 * i, 1 + i % 2 * 3)).collect());
    steps.extend([(2030, 41), (1020, 7), (250, 70)].map(|row| vec![row]));
    steps
}

/// One prefill with the first number of `heads` must be right. With each number, however rows are cut,
/// a head must get the bits that it has there.
fn check(heads: &[usize], [latent_dim, rope_dim]: [usize; 2], top_k: Option<usize>) {
    let (rig, all) = (&rig(false), LatentShape { heads: heads[0], latent_dim, rope_dim, top_k });
    let sequence = &Sequence::new(all);
    let pool = &Buffer::holding(&rig.stream, &sequence.pool()).unwrap();
    let layer = |shape| {
        let latent = BareLatent::new(rig, shape, None, &limits()).unwrap();
        Layer { rig, sequence, shape, pool, latent }
    };
    let whole = layer(all).chunks(&[(0, LENGTH)]);
    let outputs = |at: usize| &whole[at * all.heads * all.query_dim()..];
    let sampled: Vec<_> = (0..LENGTH).step_by(23).chain(EDGES).collect();
    sampled.into_par_iter().for_each(|position| {
        let head = position % all.heads;
        let got = outputs(position)[head * all.query_dim()..].iter();
        let got = got.map(|&bits| bf16::from_bits(bits).to_f32());
        let error = relative_error(got, &sequence.reference(position, head));
        assert!(error < 1e-2, "{all:?}: position {position}, head {head} is off by {error}");
    });

    for shape in heads.iter().map(|&heads| LatentShape { heads, ..all }) {
        let mut layer = layer(shape);
        let want = |rows: &[(usize, usize)]| {
            let each = positions(rows).map(|at| &outputs(at)[..shape.heads * shape.query_dim()]);
            each.collect::<Vec<_>>().concat()
        };
        for rows in steps() {
            assert!(
                layer.chunks(&rows) == want(&rows),
                "{shape:?}: rows from {:?} differ",
                rows[0]
            );
        }
        for (position, slack) in EDGES.into_iter().flat_map(|edge| [(edge, 1), (edge, 1100)]) {
            let same = layer.pending(position, position + slack) == want(&[(position, 1)]);
            assert!(same, "{shape:?}: {position} differs when planned {slack} further on");
        }
    }
}

#[test]
fn latent_attention_is_right_and_the_same_however_rows_and_heads_are_cut() {
    check(&[128, 64, 16], [512, 64], None);
}

#[test]
fn latent_attention_is_right_in_odd_shapes() {
    check(&[20, 5], [40, 16], None);
    check(&[3], [328, 48], None);
}

#[test]
fn sparse_attention_is_right_and_the_same_however_rows_and_heads_are_cut() {
    check(&[72, 16], [512, 64], Some(1200));
    check(&[4, 1], [32, 16], Some(40));
}

/// The values are small integers, so the scores are exact and many are equal.
fn check_choices(shape @ IndexShape { heads, head_dim, top_k }: IndexShape, spread: u8) {
    let rig = &rig(false);
    let integers = |seed, count, spread: u8| -> Vec<f32> {
        let centred = |byte| f32::from(byte % (2 * spread + 1)) - f32::from(spread);
        random_bytes(seed, count).into_iter().map(centred).collect()
    };
    let rows = [(LENGTH - 3, 3), (top_k - 2, 5), (0, 1), (1500, 2), (2047, 2)];
    let tokens = positions(&rows).count();
    let (queries, weights) =
        (integers(1, tokens * heads * head_dim, 1), integers(2, tokens * heads, spread));
    // Keys repeat, so the last one to be chosen always has equals.
    let keys = integers(3, 97 * head_dim, spread);
    let key = |position: usize| &keys[position % 97 * head_dim..][..head_dim];
    let mut pool = vec![f32::NAN; 2 * PAGES * PAGE_TOKENS * head_dim];
    (0..LENGTH).for_each(|at| {
        pool[entry_of(at) as usize * head_dim..][..head_dim].copy_from_slice(key(at))
    });

    let in_bf16 = |values: &[f32]| {
        Buffer::holding(&rig.stream, &values.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>())
            .unwrap()
    };
    let buffers =
        [in_bf16(&pool), in_bf16(&queries), Buffer::holding(&rig.stream, &weights).unwrap()];
    let [first, queries_at, weights_at] = buffers.each_ref().map(Buffer::address);
    let attention = LatentShape { heads: 1, latent_dim: 32, rope_dim: 16, top_k: Some(40) };
    let mut latent = BareLatent::new(rig, attention, Some(shape), &limits()).unwrap();
    latent.set_rows(&rig.stream, plan(&rows)).unwrap();
    let chooser = latent.chooser.as_mut().unwrap();
    chooser.run_tokens = 5;
    let pages = Pages { first, stride: PAGE_TOKENS * head_dim * 2 };
    let scoring = Scoring { keys: pages, queries: queries_at, weights: (weights_at, heads) };
    chooser.run(&rig.stream, &latent.slots, tokens + 3, scoring).unwrap();
    let chosen: Vec<u32> = chooser.chosen.buffer().read(&rig.stream, 0, tokens * top_k).unwrap();

    for (token, position) in positions(&rows).enumerate() {
        let score = |at| {
            let heads = queries.chunks(head_dim).zip(&weights).skip(token * heads).take(heads);
            let product =
                |query: &[f32]| query.iter().zip(key(at)).map(|(q, k)| q * k).sum::<f32>();
            heads.map(|(query, weight)| weight * product(query).max(0.0)).sum::<f32>() as i64
        };
        let (scores, mut best): (Vec<_>, Vec<_>) =
            ((0..97).map(score).collect(), (0..=position).collect());
        best.sort_by_key(|at| -scores[at % 97]);
        best.truncate(top_k);
        best.sort();
        let want: Vec<_> = best.into_iter().map(entry_of).collect();
        assert!(chosen[token * top_k..].starts_with(&want), "{shape:?}: position {position}");
    }
}

#[test]
fn the_indexer_chooses_the_best_keys_and_the_earlier_among_equals() {
    check_choices(IndexShape { heads: 64, head_dim: 128, top_k: 2048 }, 20);
    check_choices(IndexShape { heads: 32, head_dim: 128, top_k: 700 }, 3);
    check_choices(IndexShape { heads: 8, head_dim: 32, top_k: 40 }, 1);
}

#[test]
fn head_matmuls_are_right_and_the_same_in_any_batch() {
    const HEADS: usize = 3;
    const TOKENS: usize = 150;
    let rig = &rig(false);
    for (inputs, outputs, transposed) in
        [(192, 512, true), (512, 128, false), (24, 40, true), (40, 24, false), (264, 8, false)]
    {
        let gemm = HeadGemm::new(&rig.loader, HEADS, HeadProduct { inputs, outputs, transposed });
        let (x, w) =
            (noise(1, TOKENS * HEADS * inputs, 1.0), noise(2, HEADS * inputs * outputs, 0.1));
        let [x_at, w_at] = [&x, &w].map(|values| Buffer::holding(&rig.stream, values).unwrap());
        let run = |tokens| -> Vec<bf16> {
            let out = poisoned(rig, tokens * HEADS * outputs * 2);
            let [from, to] = [(&x_at, inputs), (&out, outputs)]
                .map(|(x, n)| Heads::packed(x.address(), HEADS, n));
            gemm.run(&rig.stream, tokens, from, (w_at.address(), inputs * outputs), to).unwrap();
            out.read(&rig.stream, 0, tokens * HEADS * outputs).unwrap()
        };
        let all = run(TOKENS);
        all.par_chunks(outputs).zip(x.par_chunks(inputs)).enumerate().for_each(
            |(index, (got, x))| {
                let w = &w[index % HEADS * inputs * outputs..];
                let weight = |n: usize, k: usize| {
                    w[if transposed { k * outputs + n } else { n * inputs + k }].to_f64()
                };
                let output = |n| (0..inputs).map(|k| x[k].to_f64() * weight(n, k)).sum();
                let error = relative_error(
                    got.iter().map(|x| x.to_f32()),
                    &Vec::from_iter((0..outputs).map(output)),
                );
                assert!(error < 5e-3, "{inputs} to {outputs}: head {index} is off by {error}");
            },
        );
        assert!(
            [1, 17].into_iter().all(|tokens| all.starts_with(&run(tokens))),
            "{inputs} to {outputs}"
        );
    }
}
