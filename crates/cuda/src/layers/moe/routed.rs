//! Reports the experts that each token was routed to.

use std::ops::Range;

use baton_core::{RoutingShape, RowInput, StepOutput, StepPlan, TokenTree};
use baton_engine::STEPS_IN_FLIGHT_MAX;
use baton_model::{Decoder, Op};

use crate::{
    error::Result,
    layers::Builder,
    runtime::{Address, Pinned, Region, Stream},
};

/// Where every step leaves its experts, as `[tokens, layers, top_k]` in 16 bits.
#[derive(Clone)]
pub struct RoutingLog {
    shape: RoutingShape,
    ids: Region,
}

/// One layer's part of the log, in one pass.
#[derive(Clone, Copy)]
pub struct LayerLog {
    pub first: Address,
    /// Ids from one token's to the next one's.
    pub stride: usize,
    /// Those of the routed tokens that are this rank's own, as the first and their number.
    pub tokens: (usize, usize),
}

impl RoutingLog {
    pub fn of_layer(&self, layer: usize, tokens: (usize, usize)) -> LayerLog {
        let first = self.ids.address().offset(2 * layer * self.shape.top_k);
        LayerLog { first, stride: self.stride(), tokens }
    }

    fn stride(&self) -> usize {
        self.shape.layers * self.shape.top_k
    }
}

/// A row whose experts are wanted.
struct Wanted {
    row: usize,
    tokens: Range<usize>,
    tree: Option<TokenTree>,
}

/// Brings the log to the host, in the steps that want it.
pub struct RoutedExperts {
    log: RoutingLog,
    /// How many experts a token has in each layer. The rest of the log is never written.
    top_k: Vec<usize>,
    /// For each step in flight.
    flights: Vec<(Vec<Wanted>, Pinned)>,
}

impl RoutedExperts {
    /// Makes the `builder`'s layers keep a log. `None` for a model that has no experts.
    pub fn new(builder: &mut Builder, decoder: &Decoder) -> Result<Option<Self>> {
        let Some(shape) = decoder.routing_shape() else { return Ok(None) };
        let mut top_k = vec![0; shape.layers];
        for block in &decoder.blocks {
            for op in block.branch.ops() {
                if let Op::Moe(moe) = op {
                    top_k[block.layer] = moe.router.top_k;
                }
            }
        }
        let words = (builder.limits.tokens * shape.layers * shape.top_k).div_ceil(2);
        let log =
            RoutingLog { shape, ids: builder.scratch.activations("routed experts", 4 * words) };
        builder.routing = Some(log.clone());
        let flight = |_| Ok((Vec::new(), Pinned::new(builder.stream.gpu(), words)?));
        let flights = (0..STEPS_IN_FLIGHT_MAX).map(flight).collect::<Result<_>>()?;
        Ok(Some(Self { log, top_k, flights }))
    }

    pub fn shape(&self) -> RoutingShape {
        self.log.shape
    }

    /// Follows the plan's pass, and starts copying what it wants.
    pub fn request(&mut self, stream: &Stream, plan: &StepPlan, flight: usize) -> Result<()> {
        let ((wanted, pinned), mut end) = (&mut self.flights[flight], 0);
        wanted.clear();
        for (index, row) in plan.rows.iter().enumerate() {
            let tokens = end..end + row.input.num_tokens() as usize;
            end = tokens.end;
            if plan.routed.binary_search(&index).is_ok() {
                let tree =
                    if let RowInput::Tree { tree, .. } = &row.input { Some(tree) } else { None };
                wanted.push(Wanted { row: index, tokens, tree: tree.cloned() });
            }
        }
        let Some(last) = wanted.last() else { return Ok(()) };
        pinned.receive(stream, self.log.ids.buffer(), 2 * last.tokens.end * self.log.stride())
    }

    /// Once that step has ended.
    pub fn fill(&self, output: &mut StepOutput, flight: usize) {
        let ((wanted, pinned), shape) = (&self.flights[flight], self.log.shape);
        let ids: &[u16] = bytemuck::cast_slice(pinned.words());
        for Wanted { row, tokens, tree } in wanted {
            let row = &mut output.rows[*row];
            let path = match tree {
                Some(tree) => tree.accept(&row.picks),
                None => (0..tokens.len() as u32).collect(),
            };
            for node in path {
                let layers =
                    ids[(tokens.start + node as usize) * self.log.stride()..].chunks(shape.top_k);
                for (&top_k, layer) in self.top_k.iter().zip(layers) {
                    let chosen =
                        layer[..top_k].iter().chain(std::iter::repeat(&0)).take(shape.top_k);
                    row.routed_experts.extend(
                        chosen.flat_map(|id| id.to_le_bytes().into_iter().take(shape.id_bytes())),
                    );
                }
            }
        }
    }
}
