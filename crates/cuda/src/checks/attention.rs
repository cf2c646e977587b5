use std::ops::Range;

use baton_core::{ImageFeatures, PAGE_TOKENS, PlacedImage, Row, RowImages, RowInput, StepPlan};
use float8::F8E4M3;
use half::{bf16, f16};
use rayon::prelude::*;

use super::{NAN_BYTE, poisoned, relative_error, rig};
use crate::{
    layers::attention::HeadShape,
    rig::{BareAttention, Rig, noise, row, sink},
    runtime::Buffer,
    step::Limits,
};

/// Three segments, the last of which ends inside a page.
const LENGTH: usize = 2203;
const PAGES: usize = LENGTH.div_ceil(PAGE_TOKENS);
/// The room for other layers in each page of the pool, before this layer's part.
const OTHER_LAYERS_BYTES: usize = 2048;
/// Where the table entries of freed pages point.
const NAN_PAGE: usize = 0;

/// Where a two-way layer has images. Two touch, one has a few queries, and one lies across a segment's end.
const IMAGES: [Range<usize>; 5] = [3..40, 40..131, 254..257, 700..1900, 2040..2100];

/// One sequence, whose pages lie backwards in the odd places of a pool that is otherwise NaN.
struct Sequence {
    shape: HeadShape,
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
    fn new(shape: HeadShape) -> Self {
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
        let bytes: Vec<u8> = match self.shape.fp8_kv {
            true => pool.into_iter().map(|x| to_fp8(x).to_bits()).collect(),
            false => bytemuck::cast_slice(&pool).to_vec(),
        };
        let pages = bytes.chunks(self.shape.page_bytes());
        pages.flat_map(|page| [&[NAN_BYTE; OTHER_LAYERS_BYTES], page]).collect::<Vec<_>>().concat()
    }

    fn reference(&self, position: usize, head: usize, window: Option<u32>) -> Vec<f64> {
        let HeadShape { heads, kv_heads, head_dim, .. } = self.shape;
        let (query, kv_head) =
            (self.head(&self.queries, heads, position, head), head / (heads / kv_heads));
        let mut out = vec![0.0; head_dim];
        let mut total = if self.shape.has_sinks { f64::from(sink(head)).exp() } else { 0.0 };
        let image = IMAGES.iter().find(|image| self.shape.two_way && image.contains(&position));
        for seen in first_seen(position, window)..image.map_or(position + 1, |image| image.end) {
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

/// A layer with one window, which holds the sequence in every slot. Rows are (start, tokens).
struct Layer<'a> {
    rig: &'a Rig,
    sequence: &'a Sequence,
    pool: &'a Buffer,
    window: Option<u32>,
    attention: BareAttention,
}

impl<'a> Layer<'a> {
    fn new(rig: &'a Rig, sequence: &'a Sequence, pool: &'a Buffer, window: Option<u32>) -> Self {
        let limits = Limits::plain(256, LENGTH, PAGES, 256);
        let mut attention = BareAttention::new(rig, sequence.shape, window, &limits).unwrap();
        attention.page_stride += OTHER_LAYERS_BYTES;
        Self { rig, sequence, pool, window, attention }
    }

    /// The pages of a row, without those that its window lets it free.
    fn table(&self, (start, tokens): (usize, usize)) -> impl Iterator<Item = usize> + use<> {
        let freed = first_seen(start, self.window) / PAGE_TOKENS;
        let pages = 0..(start + tokens).div_ceil(PAGE_TOKENS);
        pages.map(move |index| if index < freed { NAN_PAGE } else { page_of(index) })
    }

    fn chunks(&mut self, rows: &[(usize, usize)]) -> Vec<bf16> {
        let chunk = |(slot, &(start, n))| row(slot, start, n, self.table((start, n)));
        let plan = rows.iter().enumerate().map(chunk).collect();
        self.set_rows(plan);
        self.attend(rows)
    }

    /// Decodes at `position`, of which the planner knows only that it is at most `position_max`.
    fn pending(&mut self, position: usize, position_max: usize) -> Vec<bf16> {
        self.set_rows(vec![row(0, position - 1, 1, self.table((position, 1)))]);
        let input = RowInput::Pending { position_max: position_max as u32 };
        self.set_rows(vec![Row { input, ..row(0, position, 1, []) }]);
        self.attend(&[(position, 1)])
    }

    fn set_rows(&mut self, rows: Vec<Row>) {
        let placed = |image: &Range<usize>| PlacedImage {
            span: image.start as u32..image.end as u32,
            width: 1,
            fed: 0,
            features: Some(ImageFeatures::Bf16(Default::default())),
        };
        let images = (0..rows.len()).filter(|_| self.sequence.shape.two_way);
        let images =
            images.map(|row| RowImages { row, images: IMAGES.iter().map(placed).collect() });
        let plan = StepPlan { images: images.collect(), rows, ..StepPlan::default() };
        self.attention.set_plan(&self.rig.stream, &plan).unwrap();
    }

    fn attend(&mut self, rows: &[(usize, usize)]) -> Vec<bf16> {
        let (stream, shape) = (&self.rig.stream, self.sequence.shape);
        let queries = select(&self.sequence.queries, rows);
        let padding = vec![bf16::ZERO; shape.padded_dim() - shape.head_dim];
        let padded = queries.chunks(shape.head_dim).flat_map(|x| [x, &padding].concat());
        let bits =
            |x: bf16| if shape.fp8_kv { f16::from_f32(x.into()).to_bits() } else { x.to_bits() };
        let padded = Buffer::holding(stream, &padded.map(bits).collect::<Vec<_>>()).unwrap();
        let pool = self.pool.address().offset(OTHER_LAYERS_BYTES);
        let [apart, within] = [true, false].map(|folds_apart| {
            let out = poisoned(self.rig, queries.len() * 2);
            self.attention.folds_apart = folds_apart;
            self.attention.run(stream, &padded, pool, &out).unwrap();
            out.read(stream, 0, queries.len()).unwrap()
        });
        assert!(apart == within, "{shape:?}: rows from {:?} differ when folded apart", rows[0]);
        within
    }
}

fn first_seen(position: usize, window: Option<u32>) -> usize {
    (position + 1).saturating_sub(window.unwrap_or(u32::MAX) as usize)
}

fn select(by_position: &[bf16], rows: &[(usize, usize)]) -> Vec<bf16> {
    let width = by_position.len() / LENGTH;
    rows.iter()
        .flat_map(|&(start, n)| &by_position[start * width..][..n * width])
        .copied()
        .collect()
}

/// Returns the outputs of one prefill, which must be right.
fn check_prefill(layer: &mut Layer) -> Vec<bf16> {
    let Layer { sequence, window, .. } = *layer;
    let shape = sequence.shape;
    let whole = layer.chunks(&[(0, LENGTH)]);
    whole.par_chunks(shape.head_dim).enumerate().step_by(5).for_each(|(index, got)| {
        let (position, head) = (index / shape.heads, index % shape.heads);
        let want = sequence.reference(position, head, window);
        let error = relative_error(got.iter().map(|x| x.to_f32()), &want);
        assert!(
            error < 1e-2,
            "{shape:?} {window:?}: position {position}, head {head} is off by {error}"
        );
    });
    whole
}

fn check_two_way(mut layer: Layer) {
    let (shape, window, whole) = (layer.sequence.shape, layer.window, check_prefill(&mut layer));
    let mut steps = Vec::from(IMAGES.map(|image| vec![(image.start, image.len())]));
    steps.extend([vec![(0, 131), (2100, 1), (250, 9), (1900, 200)], vec![(600, LENGTH - 600)]]);
    // These rows have the same pages, so their text is bundled.
    steps.push((0..20).map(|row| (2030 + row % 10, 75)).collect());
    for rows in steps {
        let same = layer.chunks(&rows) == select(&whole, &rows);
        assert!(same, "{shape:?} {window:?}: rows from {:?} differ from one prefill", rows[0]);
    }
}

fn check(mut layer: Layer) {
    let (shape, window, whole) = (layer.sequence.shape, layer.window, check_prefill(&mut layer));
    let edges = [15, 16, 127, 128, 300, 1023, 1024, 1150, 1151, 2046, 2047, 2048, LENGTH - 1];
    let mut steps: Vec<_> = edges.map(|position| vec![(position, 1)]).into();
    steps.push(vec![(0, 1)]);
    for rows in [8, 32, 256] {
        steps.push((0..rows).map(|i| (LENGTH - 1 - 2048 / rows * i, 1)).collect());
    }
    steps.push(vec![(1000, 77), (2100, 1), (3, 2), (1077, LENGTH - 1077)]);
    steps.push((0..200).map(|i| (LENGTH - 10 - 10 * i, 1 + i % 2 * 9)).collect());
    steps.extend([(2030, 41), (1020, 7), (1022, 4), (700, 20), (250, 70)].map(|row| vec![row]));
    for rows in steps {
        let same = layer.chunks(&rows) == select(&whole, &rows);
        assert!(same, "{shape:?} {window:?}: rows from {:?} differ from one prefill", rows[0]);
    }
    for (position, slack) in edges.into_iter().flat_map(|edge| [(edge, 1), (edge, 200)]) {
        let same = layer.pending(position, position + slack) == select(&whole, &[(position, 1)]);
        assert!(same, "{shape:?} {window:?}: {position} differs when planned {slack} further on");
    }

    if shape.fp8_kv {
        layer.attention.out_scale = 2.0;
        for rows in [[(5, 1)], [(LENGTH - 1, 1)]] {
            let doubled: Vec<_> = select(&whole, &rows).into_iter().map(|x| x + x).collect();
            assert!(layer.chunks(&rows) == doubled, "{shape:?} {window:?}: {rows:?} is not scaled");
        }
    }
}

/// Shapes are (heads, KV heads, head size).
fn check_shapes(rig: &Rig, fp8_kv: bool, shapes: [(usize, usize, usize); 4]) {
    for (heads, kv_heads, head_dim) in shapes {
        let shape = HeadShape { fp8_kv, ..HeadShape::plain(heads, kv_heads, head_dim) };
        check_windows(rig, shape, &[None, Some(5), Some(200), Some(1024), Some(1100)]);
    }
}

/// The heads of gpt-oss, a group that does not divide an item, and both kinds of wide heads.
fn check_sinks(rig: &Rig, fp8_kv: bool) {
    for (heads, kv_heads, head_dim) in [(16, 2, 64), (6, 2, 128), (4, 2, 256), (3, 1, 336)] {
        let shape =
            HeadShape { fp8_kv, has_sinks: true, ..HeadShape::plain(heads, kv_heads, head_dim) };
        check_windows(rig, shape, &[None, Some(128), Some(1100)]);
    }
}

/// The head sizes of Gemma's layers that look both ways.
fn check_images(rig: &Rig, fp8_kv: bool) {
    for (heads, kv_heads, head_dim) in [(2, 1, 256), (3, 1, 128)] {
        let (has_sinks, two_way) = (false, true);
        let shape =
            HeadShape { fp8_kv, has_sinks, two_way, ..HeadShape::plain(heads, kv_heads, head_dim) };
        check_windows(rig, shape, &[None, Some(200)]);
    }
}

fn check_windows(rig: &Rig, shape: HeadShape, windows: &[Option<u32>]) {
    let sequence = Sequence::new(shape);
    let pool = Buffer::holding(&rig.stream, &sequence.pool()).unwrap();
    for &window in windows {
        let check = if shape.two_way { check_two_way } else { check };
        check(Layer::new(rig, &sequence, &pool, window));
    }
}

const NARROW: [(usize, usize, usize); 4] = [(32, 8, 128), (9, 3, 64), (7, 1, 96), (2, 2, 16)];
const WIDE: [(usize, usize, usize); 4] = [(4, 2, 256), (8, 1, 512), (3, 1, 144), (2, 2, 336)];

#[test]
fn attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(false), false, NARROW);
}

#[test]
fn wide_attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(false), false, WIDE);
}

#[test]
fn fp8_attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(false), true, NARROW);
}

#[test]
fn fp8_wide_attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(false), true, WIDE);
}

#[test]
fn portable_attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(true), false, NARROW);
}

#[test]
fn portable_wide_attention_is_right_and_the_same_however_rows_are_cut() {
    check_shapes(&rig(true), false, WIDE);
}

#[test]
fn attention_with_sinks_is_right_and_the_same_however_rows_are_cut() {
    check_sinks(&rig(false), false);
}

#[test]
fn fp8_attention_with_sinks_is_right_and_the_same_however_rows_are_cut() {
    check_sinks(&rig(false), true);
}

#[test]
fn portable_attention_with_sinks_is_right_and_the_same_however_rows_are_cut() {
    check_sinks(&rig(true), false);
}

#[test]
fn attention_is_two_way_within_images() {
    check_images(&rig(false), false);
}

#[test]
fn fp8_attention_is_two_way_within_images() {
    check_images(&rig(false), true);
}

#[test]
fn portable_attention_is_two_way_within_images() {
    check_images(&rig(true), false);
}
