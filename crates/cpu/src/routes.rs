//! The experts that a forward pass chooses, kept for the rows that ask for them.

use baton_core::{RoutingShape, RowInput, RowOutput, StepPlan};

#[derive(Default)]
pub(crate) struct Routes {
    /// Unset in a pass that keeps none.
    shape: Option<RoutingShape>,
    /// A position's worth for each token of the batch.
    ids: Vec<u8>,
}

impl Routes {
    /// Precedes the pass over `plan`.
    pub fn begin(&mut self, plan: &StepPlan, shape: Option<RoutingShape>) {
        self.shape = shape.filter(|_| !plan.routed.is_empty());
        let width = self.shape.map_or(0, RoutingShape::position_bytes);
        self.ids.clear();
        self.ids.resize(plan.num_tokens() as usize * width, 0);
    }

    pub fn are_kept(&self) -> bool {
        self.shape.is_some()
    }

    /// `experts` has `top_k` for each token of the batch.
    pub fn record(&mut self, layer: usize, top_k: usize, experts: impl Iterator<Item = usize>) {
        let Some(shape) = self.shape else { return };
        let width = shape.id_bytes();
        for (index, expert) in experts.enumerate() {
            let at = (index / top_k * shape.layers + layer) * shape.top_k + index % top_k;
            self.ids[at * width..][..width].copy_from_slice(&expert.to_le_bytes()[..width]);
        }
    }

    /// Adds them to the outputs of the rows that ask.
    pub fn report(&self, plan: &StepPlan, outputs: &mut [RowOutput]) {
        let Some(width) = self.shape.map(RoutingShape::position_bytes) else { return };
        let mut rest = &self.ids[..];
        for (index, (row, output)) in plan.rows.iter().zip(outputs).enumerate() {
            let own;
            (own, rest) = rest.split_at(row.input.num_tokens() as usize * width);
            output.routed_experts = match &row.input {
                _ if plan.routed.binary_search(&index).is_err() => continue,
                RowInput::Tree { tree, .. } => {
                    let of_node = |node: u32| &own[node as usize * width..][..width];
                    tree.accept(&output.picks).into_iter().flat_map(of_node).copied().collect()
                }
                _ => own.to_vec(),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_take_two_bytes_beyond_256_experts_and_dense_layers_have_zeros() {
        let shape = RoutingShape { layers: 2, top_k: 2, experts: 257 };
        let mut routes = Routes { shape: Some(shape), ids: vec![0; 2 * shape.position_bytes()] };
        routes.record(1, 2, [256, 1, 2, 3].into_iter());
        assert_eq!(routes.ids, [0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 2, 0, 3, 0]);
        assert_eq!(RoutingShape { experts: 256, ..shape }.id_bytes(), 1);
    }
}
