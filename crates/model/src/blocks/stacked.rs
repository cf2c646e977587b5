//! A matrix whose rows lie apart in the checkpoint.

use std::ops::Range;

use super::Weight;

/// Views of one stored matrix, end to end.
#[derive(Clone, Debug)]
pub struct StackedWeight {
    runs: Vec<Weight>,
    shape: [usize; 2],
}

impl StackedWeight {
    /// `runs` is not empty, and none of them is stacked itself.
    pub(super) fn new(runs: Vec<Weight>) -> Self {
        let shape = [runs.iter().map(|run| run.shape()[0]).sum(), runs[0].shape()[1]];
        Self { runs, shape }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn runs(&self) -> &[Weight] {
        &self.runs
    }

    pub(super) fn rows(&self, rows: Range<usize>) -> Self {
        let (mut runs, mut first) = (Vec::new(), 0);
        for run in &self.runs {
            let end = first + run.shape()[0];
            if rows.start < end && first < rows.end {
                runs.push(run.rows(rows.start.saturating_sub(first)..rows.end.min(end) - first));
            }
            first = end;
        }
        Self::new(runs)
    }
}
