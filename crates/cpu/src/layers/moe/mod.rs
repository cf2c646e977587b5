//! A mixture of experts.

mod routing;
mod shared;

use baton_engine::DeviceError;
use baton_model::Columns;

use self::{
    routing::{Routing, RoutingRule},
    shared::SharedExpert,
};
use super::{Layer, Norm, Pass, Site, mlp};
use crate::{
    Machine,
    adapters::RowAdapters,
    group::{ExpertRows, Group},
    linear::Matrix,
};

pub(super) struct Moe {
    layer: usize,
    hidden_size: usize,
    /// With it, the router reads the residual stream.
    router_norm: Option<Norm>,
    router: Matrix,
    rule: RoutingRule,
    /// Both matrices of each expert in this rank's share.
    experts: Vec<[Matrix; 2]>,
    /// The outputs of both.
    columns: [Columns; 2],
    shared: Option<SharedExpert>,
}

impl Moe {
    pub fn new(
        machine: &mut Machine,
        moe: &baton_model::Moe,
        site: Site,
    ) -> Result<Self, DeviceError> {
        let (baton_model::Moe { router, experts, shared }, columns) = (moe, moe.columns());
        let (hidden_size, count) = (site.decoder.hidden_size, experts.len());
        let expert = |whole: &baton_model::Mlp| {
            let part = whole.part(columns, site.shard);
            Ok([mlp::gate_up(machine, &part)?, Matrix::new(machine, &part.down)?])
        };
        let share = experts[site.placement.experts(count)].iter().map(expert);
        let experts = share.collect::<Result<_, DeviceError>>()?;
        Ok(Self {
            layer: site.layer,
            hidden_size,
            router_norm: router.norm.as_ref().map(|norm| Norm::new(norm, hidden_size)),
            router: Matrix::new(machine, &router.linear)?,
            rule: RoutingRule::new(router),
            experts,
            columns,
            shared: shared
                .as_ref()
                .map(|x| SharedExpert::new(machine, x, site.shard))
                .transpose()?,
        })
    }

    /// Replaces each row with its expert's output, reading an expert's weights once for all.
    fn compute(
        &self,
        machine: &mut Machine,
        group: &Group,
        rows: &mut ExpertRows,
        adapters: &[RowAdapters],
        inner: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let (experts, none) = (self.experts.iter().zip(rows).enumerate(), RowAdapters::default());
        for (index, ([gate_up, down], rows)) in experts.filter(|(_, (_, rows))| !rows.is_empty()) {
            let adapters = adapters.get(index).unwrap_or(&none);
            gate_up.apply_adapted(machine, adapters, rows, inner);
            group.all_gather(self.columns[0], inner)?;
            down.apply_adapted(machine, adapters, inner, rows);
            group.all_gather(self.columns[1], rows)?;
        }
        Ok(())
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
                self.router.apply_adapted(machine, &pass.adapters, out, &mut scratch);
            }
            None => self.router.apply_adapted(machine, &pass.adapters, input, &mut scratch),
        }
        let routing = Routing::new(machine.isa, &self.rule, &scratch);
        routing.record(self.layer, pass.routes);
        let mut rows = routing.scatter(input, self.hidden_size);
        let mut adapters = Vec::new();
        // Where ranks exchange rows, no adapter that changes an expert is loaded.
        if !pass.adapters.is_empty() && !pass.group.placement.shares_experts() {
            adapters.extend(routing.tokens().into_iter().map(|it| pass.adapters.of_rows(it)));
        }
        pass.group.at_experts(&mut rows, |rows| {
            self.compute(machine, pass.group, rows, &adapters, &mut scratch)
        })?;
        routing.combine(&rows, self.hidden_size, out);
        pass.scratch.give_back(scratch);
        self.shared.iter().try_for_each(|shared| shared.add(pass, input, out))
    }
}
