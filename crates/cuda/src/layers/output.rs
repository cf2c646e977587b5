//! The matmul that ends an op. A shard has only some columns of its input, and computes only some of
//! its outputs, so both are gathered.

use std::sync::Arc;

use baton_model::{self as model, Columns};

use super::{Builder, Pass, Projection, residual::Term};
use crate::{
    error::Result,
    runtime::{Address, Buffer, Region},
};

pub struct OutputProjection {
    projection: Projection,
    /// For all of `out`.
    bias: Option<Arc<Buffer>>,
    /// On a shard, the input's columns, and where they are gathered.
    whole_input: Option<(Columns, Region)>,
    /// On a shard, the output's columns, and where its own wait to be gathered.
    partial_output: Option<(Columns, Region)>,
    out: Region,
}

impl OutputProjection {
    /// `linear` is whole, and the shards have computed its input in these `inputs`.
    pub fn new(
        builder: &mut Builder,
        linear: &model::Linear,
        inputs: Columns,
        out: Region,
    ) -> Result<Self> {
        let (outputs, shard) = (Columns::of([linear]), builder.shard);
        let own = Self::of_part(builder, &linear.part(outputs, shard), inputs, out)?;
        if shard.is_whole() {
            return Ok(own);
        }
        Ok(Self {
            bias: builder.bias(linear)?.map(Arc::new),
            partial_output: Some((
                outputs,
                builder.rows("partial output", own.projection.linear.matrix.n),
            )),
            ..own
        })
    }

    /// One that leaves only the outputs of `part` in `out`.
    pub fn of_part(
        builder: &mut Builder,
        part: &model::Linear,
        inputs: Columns,
        out: Region,
    ) -> Result<Self> {
        let projection = Projection::new(builder, &[part])?;
        let whole_input = builder.gathered_rows(inputs);
        Ok(Self {
            bias: projection.linear.bias.clone(),
            projection,
            whole_input,
            partial_output: None,
            out,
        })
    }

    pub fn term(&self) -> Term {
        Term { values: self.out.clone(), bias: self.bias.clone(), norm: None, mixture: None }
    }

    /// `x` has this shard's columns of the pass's rows, in bf16.
    pub fn run(&self, pass: &Pass, mut x: Address) -> Result<()> {
        if let Some((columns, whole)) = &self.whole_input {
            pass.all_gather(pass.partial_rows(x, *columns, whole.address()))?;
            x = whole.address();
        }
        let own = self.partial_output.as_ref().map_or(&self.out, |(_, part)| part).address();
        self.projection.run(pass, x, own)?;
        let Some((columns, _)) = self.partial_output else { return Ok(()) };
        pass.all_gather(pass.partial_rows(own, columns, self.out.address()))
    }
}
