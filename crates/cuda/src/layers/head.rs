//! The end of a pass: the final norm, and the logits of the tokens that need them.

use baton_model::{self as model, Columns};

use super::{
    Builder, Norm, Pass,
    residual::{AddNorm, Residual, Update, View},
};
use crate::{
    collective::PartialRows,
    error::Result,
    linear::{LOGITS_ALIGNMENT, Matrix, Operand, Output},
    runtime::{Address, Kernel, KernelSet, Launch, Region, Source, kernels::softcap},
};

/// What a pass leaves for the sampler.
#[derive(Clone, Copy)]
pub struct Logits {
    pub values: Address,
    /// Floats from one row to the next.
    pub stride: usize,
    pub places: Address,
    pub step: Address,
    /// Where the chosen tokens become pending.
    pub slots: Address,
}

pub struct Head {
    norm: AddNorm,
    matrix: Matrix,
    /// Of a row of logits, with its padding.
    pub columns: Columns,
    /// On a shard, where its own logits wait to be gathered.
    partial: Option<Region>,
    /// The most rows in one matmul.
    slice_rows: usize,
    softcap: Option<(Kernel, f32)>,
    /// The final norm's output, with a row for each row of logits.
    pub normed: Region,
    pub logits: Region,
}

impl Head {
    /// `matrix` is the head's, if the GPU has it already. `last` is the last block's update.
    pub fn new(
        builder: &mut Builder,
        head: &model::Head,
        matrix: Option<Matrix>,
        last: &Update,
    ) -> Result<Self> {
        let (vocab, shard) = (head.linear.outputs(), builder.shard);
        let columns =
            Columns { units: vocab.div_ceil(LOGITS_ALIGNMENT), unit_width: LOGITS_ALIGNMENT };
        let own = columns.part(shard);
        let own_table = || builder.table(&head.linear.weight.rows(own.start..own.end.min(vocab)));
        let matrix = matrix.filter(|_| shard.is_whole()).map_or_else(own_table, Ok)?;
        // A portable matmul's bits follow from its largest size, which trees must not change.
        let slice_rows = match builder.loader.kernel_set {
            KernelSet::Hopper => builder.limits.logits,
            KernelSet::Portable => builder.limits.slots,
        };
        builder.will_multiply(&matrix, Output::F32, slice_rows);

        let (hidden, rows) = (builder.hidden, builder.logit_rows_max());
        // The matmul is linear, so the scale of its logits can go into the norm before it.
        let gains: Vec<_> = head.norm.gains(hidden).iter().map(|gain| gain * head.scale).collect();
        let norm = Some(Norm::new(builder.stream, &gains, head.norm.eps)?);
        let normed = builder.scratch.activations("head input", rows * hidden * 2);
        let view = View { to: normed.clone(), columns: (0, hidden), norm, format: Operand::Bf16 };
        let capping = |cap| (builder.loader.overlapping(Source::new(softcap::FILE)), cap);
        Ok(Self {
            norm: AddNorm::new(builder, last, vec![view])?,
            slice_rows,
            softcap: head.softcap.map(capping),
            normed,
            logits: builder.scratch.activations("logits", rows * columns.total() * 4),
            partial: (!shard.is_whole())
                .then(|| builder.scratch.activations("partial logits", rows * matrix.n * 4)),
            columns,
            matrix,
        })
    }

    /// `None` on a shard, which has only some rows.
    pub fn whole_matrix(&self) -> Option<Matrix> {
        self.partial.is_none().then(|| self.matrix.clone())
    }

    pub fn run(&self, pass: &Pass, residual: &Residual) -> Result<()> {
        self.norm.peek_for_logits(pass, residual)?;
        let (w, rows, logits) = (&self.matrix, pass.size.logits, self.logits.address());
        let own = self.partial.as_ref().map_or(logits, Region::address);
        for first in (0..rows).step_by(self.slice_rows) {
            let (x, out) =
                (self.normed.address().offset(first * w.k * 2), own.offset(first * w.n * 4));
            pass.gemm.multiply(
                pass.stream,
                self.slice_rows.min(rows - first),
                x,
                w,
                out,
                Output::F32,
            )?;
        }
        if self.partial.is_some() {
            let partial = pass.partial_rows(own, self.columns, logits);
            pass.all_gather(PartialRows { value_bytes: 4, rows, ..partial })?;
        }
        let Some((kernel, cap)) = &self.softcap else { return Ok(()) };
        let quads = rows * self.columns.total() / 4;
        let args = softcap::Args { logits, quads: quads as u64, cap: *cap };
        kernel.launch(pass.stream, Launch::covering(quads, 256), &args)
    }
}
