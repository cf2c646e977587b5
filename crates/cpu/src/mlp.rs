//! The second half of a layer: one MLP, or a mixture of them.

use baton_core::Placement;
use baton_engine::DeviceError;
use baton_model::{ExpertsSpec, GatedMlp, ModelSpec};

use crate::{
    Machine,
    group::Group,
    matrix::{Finish, Matrix},
    routing::{Groups, Routing},
};

pub(crate) enum Mlp {
    Dense(Gated),
    Experts(Mixture),
}

pub(crate) struct Gated {
    gate_up: Matrix,
    down: Matrix,
}

pub(crate) struct Mixture {
    spec: ExpertsSpec,
    hidden_size: usize,
    residual_scale: f32,
    router: Matrix,
    /// This rank's share.
    experts: Vec<Gated>,
}

impl Mlp {
    pub fn new(
        machine: &mut Machine,
        spec: &ModelSpec,
        placement: Placement,
        weights: &baton_model::Mlp,
    ) -> Result<Self, DeviceError> {
        let &ModelSpec { hidden_size, residual_scale, .. } = spec;
        match weights {
            baton_model::Mlp::Dense(mlp) => {
                Gated::new(machine, mlp, Finish::Add(residual_scale)).map(Self::Dense)
            }
            baton_model::Mlp::Experts { router, experts } => Ok(Self::Experts(Mixture {
                spec: spec.experts.expect("a model with experts describes them"),
                hidden_size,
                residual_scale,
                router: Matrix::stacked(machine, &[&router.clone().into()], Finish::STORE)?,
                experts: experts[placement.experts(experts.len())]
                    .iter()
                    .map(|expert| Gated::new(machine, expert, Finish::STORE))
                    .collect::<Result<_, _>>()?,
            })),
        }
    }

    /// Adds its output for each row of `x` to that row of `residual`.
    pub fn apply(
        &self,
        machine: &mut Machine,
        group: &Group,
        x: &[f32],
        scratch: &mut Vec<f32>,
        residual: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        match self {
            Self::Dense(mlp) => {
                mlp.gate_up.apply(machine, x, scratch);
                mlp.down.apply(machine, scratch, residual);
                Ok(())
            }
            Self::Experts(mixture) => mixture.apply(machine, group, x, scratch, residual),
        }
    }
}

impl Gated {
    fn new(machine: &mut Machine, weights: &GatedMlp, finish: Finish) -> Result<Self, DeviceError> {
        Ok(Self {
            gate_up: Matrix::gated(machine, &weights.gate, &weights.up)?,
            down: Matrix::stacked(machine, &[&weights.down], finish)?,
        })
    }
}

impl Mixture {
    fn apply(
        &self,
        machine: &mut Machine,
        group: &Group,
        x: &[f32],
        scratch: &mut Vec<f32>,
        residual: &mut [f32],
    ) -> Result<(), DeviceError> {
        self.router.apply(machine, x, scratch);
        let routing = Routing::new(machine.isa, self.spec, scratch);
        let mut rows = routing.scatter(x, self.hidden_size);
        group.at_experts(&mut rows, |rows| self.compute(machine, rows, scratch))?;
        routing.combine(&rows, self.hidden_size, self.residual_scale, residual);
        Ok(())
    }

    /// Replaces each row with its expert's output, reading an expert's weights once for all.
    fn compute(&self, machine: &mut Machine, rows: &mut Groups, scratch: &mut Vec<f32>) {
        for (expert, rows) in self.experts.iter().zip(rows).filter(|(_, rows)| !rows.is_empty()) {
            expert.gate_up.apply(machine, rows, scratch);
            expert.down.apply(machine, scratch, rows);
        }
    }
}
