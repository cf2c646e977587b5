//! The experts that tokens were routed to, as they are reported.

/// Each position has `[layers, top_k]` expert ids, the highest score first, as little-endian integers.
/// A layer without experts has zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingShape {
    /// All layers of the model.
    pub layers: usize,
    pub top_k: usize,
    /// Of one layer.
    pub experts: usize,
}

impl RoutingShape {
    pub fn id_bytes(self) -> usize {
        if self.experts <= 1 << u8::BITS { 1 } else { 2 }
    }

    pub fn position_bytes(self) -> usize {
        self.layers * self.top_k * self.id_bytes()
    }
}
