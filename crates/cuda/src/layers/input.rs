//! How an op gets its input, in whichever formats its matmuls take.

use baton_model as model;

use super::{
    Builder,
    residual::{Update, View},
};
use crate::{error::Result, linear::Operand, runtime::Region};

/// Where a block's ops get their input.
#[derive(Clone, Copy)]
pub enum BlockInput<'a> {
    /// From the residual stream, after this update.
    Residual(&'a Update),
    /// From rows of bf16 that a drafter has made before the first block.
    Given(&'a Region),
}

/// A block's input after one norm.
pub struct Input<'a> {
    source: BlockInput<'a>,
    norm: Option<&'a model::Norm>,
    /// All that the block's opening is to write.
    views: &'a mut Vec<View>,
    own: Vec<(Operand, Region)>,
}

impl<'a> Input<'a> {
    pub fn new(
        source: BlockInput<'a>,
        norm: Option<&'a model::Norm>,
        views: &'a mut Vec<View>,
    ) -> Self {
        Self { source, norm, views, own: Vec::new() }
    }

    /// The same input, with another norm in place of this one's.
    pub fn with_norm<'b>(&'b mut self, norm: &'b model::Norm) -> Input<'b> {
        Input::new(self.source, Some(norm), self.views)
    }

    /// Rows that will hold it in `format`.
    pub fn rows(&mut self, builder: &mut Builder, format: Operand) -> Result<Region> {
        if let BlockInput::Given(rows) = self.source {
            return Ok(rows.clone());
        }
        if let Some((_, rows)) = self.own.iter().find(|(other, _)| *other == format) {
            return Ok(rows.clone());
        }
        let hidden = builder.hidden;
        let to = builder.rows(&format!("input {}", self.views.len()), hidden);
        let norm = self.norm.map(|norm| builder.norm(norm, hidden)).transpose()?;
        self.views.push(View { to: to.clone(), columns: (0, hidden), norm, format });
        self.own.push((format, to.clone()));
        Ok(to)
    }
}
