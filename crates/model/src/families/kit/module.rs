//! Takes norms, matrices and MLPs from a checkpoint.

use crate::{
    Activation, Linear, Mlp, Norm, Result, Tensor, checkpoint::Checkpoint, config::Config,
};

pub(crate) const MLP_PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// The tensors whose names share a prefix, such as `model.layers.3.mlp.`. Names given to its
/// methods follow that prefix.
pub(crate) struct Module<'a> {
    pub checkpoint: &'a Checkpoint,
    pub config: &'a Config,
    /// Empty, or ends with a dot.
    prefix: String,
}

impl<'a> Module<'a> {
    pub fn root(checkpoint: &'a Checkpoint, config: &'a Config) -> Self {
        Self { checkpoint, config, prefix: String::new() }
    }

    /// An empty name gives the module itself.
    pub fn child(&self, name: &str) -> Self {
        let dot = if name.is_empty() { "" } else { "." };
        Self { prefix: format!("{}{name}{dot}", self.prefix), ..*self }
    }

    pub fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.has(&self.full_name(name))
    }

    /// Lets the tensors whose names start with `name` go unused.
    pub fn discard(&self, name: &str) {
        self.checkpoint.discard(&self.full_name(name));
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.checkpoint.tensor(&self.full_name(name), shape)
    }

    /// The norm of the residual stream's width whose weight is `{name}.weight`.
    pub fn norm(&self, name: &str) -> Result<Norm> {
        self.norm_of(name, self.config.hidden_size)
    }

    pub fn norm_of(&self, name: &str, width: usize) -> Result<Norm> {
        let weight = self.tensor(&format!("{name}.weight"), &[width])?;
        Ok(Norm { weight: Some(weight), ..self.unweighted_norm() })
    }

    pub fn unweighted_norm(&self) -> Norm {
        Norm { weight: None, offset: 0.0, scale: 1.0, eps: self.config.norm_eps }
    }

    /// `shape` is `[outputs, inputs]`.
    pub fn linear(&self, name: &str, shape: [usize; 2], bias: bool) -> Result<Linear> {
        let linear = Linear {
            weight: self.checkpoint.weight(&self.full_name(&format!("{name}.weight")), &shape)?,
            bias: bias.then(|| self.tensor(&format!("{name}.bias"), &shape[..1])).transpose()?,
            origin: None,
        };
        Ok(linear.named(&self.full_name(name)))
    }

    /// This module as a gated MLP of the width `inner`.
    pub fn mlp(&self, inner: usize, activation: Activation, bias: bool) -> Result<Mlp> {
        self.mlp_named(MLP_PROJECTIONS, inner, activation, bias)
    }

    pub fn mlp_named(
        &self,
        [gate, up, down]: [&str; 3],
        inner: usize,
        activation: Activation,
        bias: bool,
    ) -> Result<Mlp> {
        let hidden = self.config.hidden_size;
        Ok(Mlp {
            gate: Some(self.linear(gate, [inner, hidden], bias)?),
            up: self.linear(up, [inner, hidden], bias)?,
            down: self.linear(down, [hidden, inner], bias)?,
            activation,
        })
    }
}
