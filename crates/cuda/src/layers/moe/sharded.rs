//! What a shard adds to a layer of experts. It has some outputs of both matmuls of every expert, so the
//! shards gather the activations between the two, and then each token's weighted sum.

use baton_model::Columns;

use super::Experts;
use crate::{
    collective::PartialRows,
    error::Result,
    layers::{Builder, Pass, residual::Mixture},
    linear::{Operand, TILE_ROWS_MAX},
    runtime::{Address, Kernel, Launch, Region, Source, kernels::mix_part},
};

/// For rows of `width` columns.
pub fn mix_source(width: usize, top_k: usize, has_shared_expert: bool) -> Source {
    let source = Source::new(mix_part::FILE).with("HIDDEN", width).with("TOP_K", top_k);
    source.with_flag("HAS_SHARED", has_shared_expert)
}

pub struct Sharded {
    inner: Columns,
    outer: Columns,
    activations: Region,
    mix: Kernel,
    partial_sums: Region,
    pub sums: Region,
}

impl Sharded {
    /// For up to `tokens` that are routed at a time.
    pub fn new(
        builder: &mut Builder,
        [inner, outer]: [Columns; 2],
        top_k: usize,
        has_shared_expert: bool,
        tokens: usize,
    ) -> Self {
        let bytes = (tokens * top_k + TILE_ROWS_MAX) * Operand::row_bytes_max(inner.total());
        let width = outer.part(builder.shard).len();
        Self {
            inner,
            outer,
            activations: builder.scratch.activations("whole expert activations", bytes),
            mix: builder.loader.overlapping(mix_source(width, top_k, has_shared_expert)),
            partial_sums: builder.rows("partial output", width),
            sums: builder.rows("sums of experts", outer.total()),
        }
    }

    /// Returns where the whole rows are. `part` has one for each choice of the routed `tokens`.
    pub fn gather_activations(
        &self,
        pass: &Pass,
        experts: &Experts,
        tokens: usize,
        part: Address,
    ) -> Result<Address> {
        let (rows, choices) = (tokens * experts.shape.top_k, Some(experts.choices.address()));
        let whole = self.activations.address();
        let partial = pass.partial_rows(part, self.inner, whole);
        pass.all_gather(PartialRows { rows, choices, ..partial }).map(|()| whole)
    }

    pub fn gather_sums(&self, pass: &Pass, experts: &Experts, mixture: &Mixture) -> Result<()> {
        let (out, tokens) = (self.partial_sums.address(), pass.rows());
        let args = mix_part::Args {
            mixture: Mixture::argument(Some(mixture), pass),
            outputs: experts.outputs.address(),
            out,
            tokens: tokens as u32,
        };
        let launch = Launch::covering(tokens * experts.output_width() / 8, 128);
        self.mix.launch(pass.stream, launch, &args)?;
        pass.all_gather(pass.partial_rows(out, self.outer, self.sums.address()))
    }
}
