//! RMS and layer normalization.

use crate::Tensor;

/// `x / sqrt(mean(x²) + eps) * gain`, where `gain` is `(weight + offset) * scale`, or `scale` when
/// there is no weight.
#[derive(Clone, Debug)]
pub struct Norm {
    pub weight: Option<Tensor>,
    pub offset: f32,
    pub scale: f32,
    pub eps: f32,
}

/// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    pub weight: Tensor,
    pub bias: Tensor,
    pub eps: f32,
}

impl Norm {
    /// The gain of each of the `width` values that it norms.
    pub fn gains(&self, width: usize) -> Vec<f32> {
        let Some(weight) = &self.weight else { return vec![self.scale; width] };
        // Adding a zero offset would turn -0 into 0.
        let shifted = |x: f32| if self.offset == 0.0 { x } else { x + self.offset };
        weight.to_f32().into_iter().map(|x| shifted(x) * self.scale).collect()
    }
}
