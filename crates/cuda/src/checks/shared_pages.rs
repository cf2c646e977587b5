//! Attention for rows that share pages, against the same rows read apart.

use baton_core::{PageId, Row, RowInput, TokenTree};
use half::{bf16, f16};

use super::{NAN_BYTE, poisoned, rig};
use crate::{
    layers::attention::HeadShape,
    rig::{BareAttention, Rig, noise, random_bytes, row},
    runtime::Buffer,
    step::{Limits, examples::SharedRows},
};

const TOKENS_MAX: usize = 512;
/// The pool starts with this many pages that are alike, so it does not matter which a fork gets.
const FORK_PAGES: usize = 256;
/// Pages are cut from this much noise.
const NOISE_BYTES: usize = 1 << 20;
/// The row whose last page holds NaN.
const SPOILED_ROW: usize = 2;

struct Layers<'a> {
    rig: &'a Rig,
    shape: HeadShape,
    sharing: BareAttention,
    /// Its window hides nothing, but keeps rows out of bundles.
    apart: BareAttention,
    queries: Buffer,
    noise: Vec<u8>,
}

impl<'a> Layers<'a> {
    fn new(rig: &'a Rig, shape: HeadShape) -> Self {
        let limits = Limits { branches: true, ..Limits::plain(256, TOKENS_MAX, 1024, 256) };
        let layer = |window| BareAttention::new(rig, shape, window, &limits).unwrap();
        let bits =
            |x: bf16| if shape.fp8_kv { f16::from_f32(x.into()).to_bits() } else { x.to_bits() };
        let queries = noise(1, TOKENS_MAX * shape.heads * shape.padded_dim(), 2.0);
        let queries: Vec<_> = queries.into_iter().map(bits).collect();
        // In either type, these are numbers below 2.
        let tame = |(index, byte): (usize, u8)| match shape.fp8_kv || index % 2 == 0 {
            true => byte & 0xbf,
            false => byte & 0x80 | 0x3f,
        };
        Self {
            rig,
            shape,
            sharing: layer(None),
            apart: layer(Some(1 << 20)),
            queries: Buffer::holding(&rig.stream, &queries).unwrap(),
            noise: random_bytes(2, 2 * NOISE_BYTES).into_iter().enumerate().map(tame).collect(),
        }
    }

    fn pool(&self, pages: usize, spoiled: PageId) -> Buffer {
        let bytes = self.shape.page_bytes();
        let start = |page: usize| page.saturating_sub(FORK_PAGES) * 2006 % NOISE_BYTES;
        let pages: Vec<_> = (0..pages).map(|page| &self.noise[start(page)..][..bytes]).collect();
        let mut pool = pages.concat();
        pool[spoiled.0 as usize * bytes..][..bytes].fill(NAN_BYTE);
        Buffer::holding(&self.rig.stream, &pool).unwrap()
    }

    fn compare(&mut self, name: &str, pool: &Buffer, rows: &[Row]) {
        let (stream, width) = (&self.rig.stream, self.shape.heads * self.shape.head_dim);
        let tokens: usize = rows.iter().map(|row| row.input.num_tokens() as usize).sum();
        // Setting rows advances their slots, so it is done once.
        for layer in [&mut self.sharing, &mut self.apart] {
            layer.set_rows(stream, rows.to_vec()).unwrap();
        }
        let attend = |layer: &mut BareAttention, folds_apart| {
            let out = poisoned(self.rig, tokens * width * 2);
            layer.folds_apart = folds_apart;
            layer.run(stream, &self.queries, pool.address(), &out).unwrap();
            out.read::<u16>(stream, 0, tokens * width).unwrap()
        };
        let (together, apart) = (attend(&mut self.sharing, false), attend(&mut self.apart, false));
        assert!(together == attend(&mut self.sharing, true), "{name} differs when folded apart");
        let mut first = 0;
        for (index, row) in rows.iter().enumerate() {
            let outputs = first..first + row.input.num_tokens() as usize * width;
            first = outputs.end;
            let has_nan = bf16::from_bits(apart[outputs.start]).is_nan();
            assert!(
                !has_nan || index == SPOILED_ROW,
                "{:?}, {name}: NaN in row {index}",
                self.shape
            );
            let same = together[outputs.clone()] == apart[outputs];
            assert!(same, "{:?}, {name}: row {index} differs when it shares", self.shape);
        }
    }

    fn check(&mut self, number: usize, step: &SharedRows) {
        let mut rows = step.rows.clone();
        let pages = rows.iter_mut().flat_map(|row| &mut row.tables[0].pages);
        pages.for_each(|page| page.0 += FORK_PAGES as u32);
        let spoiled = *rows[SPOILED_ROW].tables[0].pages.last().unwrap();
        let pool = self.pool(FORK_PAGES + step.pages(), spoiled);
        self.compare(&format!("step {number}"), &pool, &rows);

        // The rows' last tokens again, of which the planner knows only that they lie no further on.
        let rewind =
            |each: &Row| row(each.slot.0 as usize, each.input.end_max() as usize - 2, 1, []);
        for layer in [&mut self.sharing, &mut self.apart] {
            layer.set_rows(&self.rig.stream, rows.iter().map(rewind).collect()).unwrap();
        }
        let pending = |each: &Row| {
            let position_max = each.input.end_max() - 1 + each.slot.0 % 3 * 100;
            Row { input: RowInput::Pending { position_max }, ..rewind(each) }
        };
        let pending: Vec<_> = rows.iter().map(pending).collect();
        self.compare(&format!("step {number}, pending"), &pool, &pending);

        let trees: Vec<_> = rows.into_iter().map(with_side_branch).collect();
        self.compare(&format!("step {number}, with trees"), &pool, &trees);
    }
}

/// Makes a tree of a row that has a few tokens.
fn with_side_branch(row: Row) -> Row {
    let drafts @ 2..=4 = row.input.num_tokens() as usize - 1 else { return row };
    let mut tree = TokenTree::chain(0, &vec![1; drafts - 1]);
    tree.push(0, 2);
    Row { input: RowInput::Tree { start: row.input.start_max(), tree }, ..row }
}

/// Shapes are (heads, KV heads, head size, whether there are sinks).
fn check(rig: &Rig, fp8_kv: bool, shapes: &[(usize, usize, usize, bool)]) {
    let steps = SharedRows::of_every_kind();
    for &(heads, kv_heads, head_dim, has_sinks) in shapes {
        let mut layers = Layers::new(
            rig,
            HeadShape { fp8_kv, has_sinks, ..HeadShape::plain(heads, kv_heads, head_dim) },
        );
        steps.iter().enumerate().for_each(|(number, step)| layers.check(number, step));
    }
}

const NARROW: &[(usize, usize, usize, bool)] =
    &[(32, 8, 128, false), (16, 2, 64, true), (6, 2, 128, true), (2, 2, 16, false)];
const WIDE: &[(usize, usize, usize, bool)] =
    &[(4, 2, 256, true), (8, 1, 512, false), (3, 1, 336, true)];

#[test]
fn attention_is_the_same_on_shared_pages() {
    check(&rig(false), false, NARROW);
}

#[test]
fn wide_attention_is_the_same_on_shared_pages() {
    check(&rig(false), false, WIDE);
}

#[test]
fn fp8_attention_is_the_same_on_shared_pages() {
    check(&rig(false), true, NARROW);
}

#[test]
fn fp8_wide_attention_is_the_same_on_shared_pages() {
    check(&rig(false), true, WIDE);
}

#[test]
fn portable_attention_is_the_same_on_shared_pages() {
    check(&rig(true), false, NARROW);
}

#[test]
fn portable_wide_attention_is_the_same_on_shared_pages() {
    check(&rig(true), false, WIDE);
}
