//! What LoRA adapters add to the experts' two matmuls.

use baton_model as model;

use crate::{
    adapters::{Copies, ExpertTiles, Site},
    error::Result,
    layers::{Activator, Builder, Pass},
    linear::Output,
    runtime::{Address, Region, Stream},
};

pub struct AdaptedExperts {
    tiles: ExpertTiles,
    gate_up: Site,
    down: Site,
    /// What the first matmul leaves for its site to activate.
    unactivated: Region,
}

impl AdaptedExperts {
    /// `None` without adapters, and where ranks share the experts, which then take none.
    pub fn new(
        builder: &mut Builder,
        experts: &[model::Mlp],
        top_k: usize,
        activator: &Activator,
    ) -> Option<Self> {
        let Builder { loader, scratch, limits, adapters, placement, .. } = builder;
        let sites = adapters.as_mut().filter(|_| !placement.shares_experts())?;
        let rows = limits.tokens * top_k;
        let mut site = |parts: fn(&model::Mlp) -> Vec<&model::Linear>, output| {
            let all = Vec::from_iter(experts.iter().map(parts));
            sites.add(loader, scratch, Copies::of_experts(&all), output, rows)
        };
        let gate_up = site(model::Mlp::gate_and_up, activator.first_matmul().1);
        let down = site(|mlp| vec![&mlp.down], Output::Bf16);
        let width: usize = experts[0].gate_and_up().iter().map(|part| part.outputs()).sum();
        Some(Self {
            tiles: ExpertTiles::new(loader, scratch, [experts.len(), top_k], limits.tokens),
            gate_up,
            down,
            unactivated: scratch.activations("expert gate and up", rows * width * 2),
        })
    }

    /// Follows the routing.
    pub fn list_tiles(&self, pass: &Pass, choices: Address) -> Result<()> {
        self.tiles.list(pass.stream, pass.tiles(&self.down), choices)
    }

    /// Where the first matmul is to write, with no activation, if its results are wanted in `activated`.
    pub fn first_output(&self, activator: &Activator, activated: Address) -> Address {
        match activator {
            Activator::Gated(_) => self.unactivated.address(),
            Activator::SquaredRelu(_) => activated,
        }
    }

    /// Follows the first matmul, and does what that does without adapters. `x` has a row for each token.
    pub fn finish_first(
        &self,
        stream: &Stream,
        tokens: usize,
        x: Address,
        activator: &Activator,
        activated: Address,
    ) -> Result<()> {
        let (site, tiles) = (&self.gate_up, self.tiles.tiles(tokens, true));
        site.shrink(stream, tiles, site.input(x), true)?;
        match *activator {
            Activator::Gated(activation) => {
                let gate_up = (self.unactivated.address(), None);
                site.activate(stream, tiles, gate_up, activation, activated)
            }
            Activator::SquaredRelu(_) => site.expand(stream, tiles, site.output(activated)),
        }
    }

    /// Follows the second matmul, from `x` to `y`.
    pub fn finish_second(
        &self,
        stream: &Stream,
        tokens: usize,
        x: Address,
        y: Address,
    ) -> Result<()> {
        let (site, tiles) = (&self.down, self.tiles.tiles(tokens, false));
        site.shrink(stream, tiles, site.input(x), true)?;
        site.expand(stream, tiles, site.output(y))
    }
}
