//! The end of a pass: the final norm, and then, unless the model pools, the logits of the tokens that need them.

use baton_model::{self as model, Columns, Pooling};

use super::{
    Builder, Norm, Pass, States,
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
    /// The final norm's output, with a row for each row of logits, or else for every token.
    pub normed: Region,
    pub norms_every_token: bool,
    projection: Option<Projection>,
}

struct Projection {
    matrix: Matrix,
    /// Of a row of logits, with its padding.
    columns: Columns,
    /// On a shard, where its own logits wait to be gathered.
    partial: Option<Region>,
    /// The most rows in one matmul.
    slice_rows: usize,
    softcap: Option<(Kernel, f32)>,
    logits: Region,
}

impl Head {
    /// `matrix` is the head's, if the GPU has it already. `last` is the last block's update.
    pub fn new(
        builder: &mut Builder,
        head: &model::Head,
        matrix: Option<Matrix>,
        last: &Update,
    ) -> Result<Self> {
        let projection = Some(Projection::new(builder, head, matrix)?);
        // The matmul is linear, so the scale of its logits can go into the norm before it.
        Ok(Self { projection, ..Self::of_norm(builder, (&head.norm, head.scale), last, false)? })
    }

    /// Ends at the states that a pooler reads.
    pub fn for_pooling(
        builder: &mut Builder,
        head: &model::Head,
        pooling: Pooling,
        last: &Update,
    ) -> Result<Self> {
        Self::of_norm(builder, (&head.norm, 1.0), last, pooling != Pooling::Last)
    }

    fn of_norm(
        builder: &mut Builder,
        (norm, scale): (&model::Norm, f32),
        last: &Update,
        norms_every_token: bool,
    ) -> Result<Self> {
        let hidden = builder.hidden;
        let rows = if norms_every_token { builder.rows_max() } else { builder.logit_rows_max() };
        let gains: Vec<_> = norm.gains(hidden).iter().map(|gain| gain * scale).collect();
        let norm = Some(Norm::new(builder.stream, &gains, norm.eps)?);
        let normed = builder.scratch.activations("head input", rows * hidden * 2);
        let view = View { to: normed.clone(), columns: (0, hidden), norm, format: Operand::Bf16 };
        let norm = AddNorm::new(builder, last, vec![view])?;
        Ok(Self { norm, normed, norms_every_token, projection: None })
    }

    /// `None` on a shard, which has only some rows.
    pub fn whole_matrix(&self) -> Option<Matrix> {
        self.projection.as_ref().filter(|x| x.partial.is_none()).map(|x| x.matrix.clone())
    }

    /// With the floats from one row to the next. `None` if the model pools.
    pub fn logits(&self) -> Option<(&Region, usize)> {
        self.projection.as_ref().map(|x| (&x.logits, x.columns.total()))
    }

    pub fn states(&self) -> States {
        let at = self.normed.address();
        if self.norms_every_token { States::OfAllTokens(at) } else { States::OfLastTokens(at) }
    }

    pub fn run(&self, pass: &Pass, residual: &Residual) -> Result<()> {
        if self.norms_every_token {
            return self.norm.peek(pass, residual);
        }
        self.norm.peek_for_logits(pass, residual)?;
        self.projection.iter().try_for_each(|x| x.run(pass, self.normed.address()))
    }
}

impl Projection {
    fn new(builder: &mut Builder, head: &model::Head, matrix: Option<Matrix>) -> Result<Self> {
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

        let rows = builder.logit_rows_max();
        let capping = |cap| (builder.loader.overlapping(Source::new(softcap::FILE)), cap);
        Ok(Self {
            slice_rows,
            softcap: head.softcap.map(capping),
            logits: builder.scratch.activations("logits", rows * columns.total() * 4),
            partial: (!shard.is_whole())
                .then(|| builder.scratch.activations("partial logits", rows * matrix.n * 4)),
            columns,
            matrix,
        })
    }

    fn run(&self, pass: &Pass, normed: Address) -> Result<()> {
        let (w, rows, logits) = (&self.matrix, pass.size.logits, self.logits.address());
        let own = self.partial.as_ref().map_or(logits, Region::address);
        for first in (0..rows).step_by(self.slice_rows) {
            let (x, out) = (normed.offset(first * w.k * 2), own.offset(first * w.n * 4));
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
