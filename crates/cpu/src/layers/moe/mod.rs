//! A mixture of experts.

mod routing;
mod shared;

use baton_engine::DeviceError;

use self::{
    routing::{Routing, RoutingRule},
    shared::SharedExpert,
};
use super::{Layer, Mlp, Norm, Pass, Site};
use crate::{Machine, group::ExpertRows, linear::Matrix};

pub(super) struct Moe {
    hidden_size: usize,
    /// With it, the router reads the residual stream.
    router_norm: Option<Norm>,
    router: Matrix,
    rule: RoutingRule,
    /// This rank's share.
    experts: Vec<Mlp>,
    shared: Option<SharedExpert>,
}

impl Moe {
    pub fn new(
        machine: &mut Machine,
        baton_model::Moe { router, experts, shared }: &baton_model::Moe,
        site: Site,
    ) -> Result<Self, DeviceError> {
        let (hidden_size, count) = (site.decoder.hidden_size, experts.len());
        let share = &experts[site.placement.experts(count)];
        Ok(Self {
            hidden_size,
            router_norm: router.norm.as_ref().map(|norm| Norm::new(norm, hidden_size)),
            router: Matrix::new(machine, &router.linear)?,
            rule: RoutingRule::new(router),
            experts: share.iter().map(|x| Mlp::new(machine, x)).collect::<Result<_, _>>()?,
            shared: shared.as_ref().map(|x| SharedExpert::new(machine, x)).transpose()?,
        })
    }

    /// Replaces each row with its expert's output, reading an expert's weights once for all.
    fn compute(&self, machine: &mut Machine, rows: &mut ExpertRows, inner: &mut Vec<f32>) {
        for (expert, rows) in self.experts.iter().zip(rows).filter(|(_, rows)| !rows.is_empty()) {
            expert.gate_up.apply(machine, rows, inner);
            expert.down.apply(machine, inner, rows);
        }
    }
}

impl Layer for Moe {
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let (machine, mut scratch) = (&mut *pass.machine, pass.scratch.take());
        match &self.router_norm {
            Some(norm) => {
                norm.apply_into(machine, residual, out);
                self.router.apply(machine, out, &mut scratch);
            }
            None => self.router.apply(machine, input, &mut scratch),
        }
        let routing = Routing::new(machine.isa, &self.rule, &scratch);
        let mut rows = routing.scatter(input, self.hidden_size);
        pass.group.at_experts(&mut rows, |rows| self.compute(machine, rows, &mut scratch))?;
        routing.combine(&rows, self.hidden_size, out);
        pass.scratch.give_back(scratch);
        self.shared.iter().try_for_each(|shared| shared.add(pass, input, out))
    }
}
