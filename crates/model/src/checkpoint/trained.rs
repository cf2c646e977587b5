//! What can go wrong in weights that come from a trainer.

use rayon::prelude::*;

use super::{Stored, Tensors};
use crate::Result;

/// Refuses weights that are not finite.
pub(crate) fn check_trained(tensors: &Tensors) -> Result<()> {
    let problem = "is not finite; the training has diverged, or its values overflow this type";
    match tensors.stored.par_iter().find_first(|(_, stored)| has_diverged(stored)) {
        Some((_, stored)) => Err(stored.invalid(problem.into())),
        None => Ok(()),
    }
}

/// A single value may be a bound, such as those of Gemma 4's clipped layers, and so infinite.
fn has_diverged(stored: &Stored) -> bool {
    let shape = stored.shape();
    shape.iter().any(|&size| size > 1) && stored.tensor(shape).is_ok_and(|it| !it.is_finite())
}
