//! Matmuls that LoRA adapters may change. Without `--enable-lora` they launch nothing more.

use baton_model as model;

use super::{Builder, Input, Pass};
use crate::{
    adapters::{Copies, Site, Strided, Tiles},
    error::Result,
    linear::{Join, Linear, Operand, Output},
    runtime::{Address, Region, kernels::activation::Activation},
};

impl Builder<'_> {
    /// `None` unless the network takes adapters.
    pub fn site(&mut self, copies: impl FnOnce() -> Copies, output: Output) -> Option<Site> {
        let Self { loader, scratch, limits, adapters, .. } = self;
        Some(adapters.as_mut()?.add(loader, scratch, copies(), output, limits.tokens))
    }
}

impl Pass<'_> {
    pub(super) fn tiles(&self, site: &Site) -> Tiles {
        site.tiles(self.rows(), self.is_narrowed)
    }

    /// Follows a matmul from `x` to `y`, and adds each row's update to `y`.
    pub(super) fn adapt(&self, site: &Site, x: Strided, y: Strided) -> Result<()> {
        site.shrink(self.stream, self.tiles(site), x, false)?;
        site.expand(self.stream, self.tiles(site), y)
    }

    /// The same, for rows with nothing between them and a matmul of [`Gemm`](crate::linear::Gemm)'s.
    fn adapt_gemm(&self, site: &Site, x: Address, y: Address) -> Result<()> {
        self.shrink_beside_gemm(site, x)?;
        site.expand(self.stream, self.tiles(site), site.output(y))
    }

    fn shrink_beside_gemm(&self, site: &Site, x: Address) -> Result<()> {
        let follows_gemm = self.gemm.is_own_kernel(self.rows());
        site.shrink(self.stream, self.tiles(site), site.input(x), follows_gemm)
    }
}

/// A matmul whose input is in bf16.
pub struct Projection {
    pub linear: Linear,
    site: Option<Site>,
}

impl Projection {
    pub fn new(builder: &mut Builder, parts: &[&model::Linear]) -> Result<Self> {
        let site = builder.site(|| Copies::one(parts), Output::Bf16);
        Ok(Self { linear: builder.linear(parts)?, site })
    }

    /// The bias is left to the kernel that reads `out`.
    pub fn run(&self, pass: &Pass, x: Address, out: Address) -> Result<()> {
        pass.gemm.convert_and_multiply(pass.stream, pass.rows(), x, &self.linear.matrix, out)?;
        self.site.iter().try_for_each(|site| pass.adapt_gemm(site, x, out))
    }
}

/// A matmul of its block's input, which the block's opening writes in the format that the weights take.
pub struct InputProjection {
    pub linear: Linear,
    x: Region,
    /// With the input in bf16.
    site: Option<(Site, Region)>,
}

impl InputProjection {
    pub fn new(builder: &mut Builder, parts: &[&model::Linear], input: &mut Input) -> Result<Self> {
        Self::joined(builder, parts, (Join::Stacked, Output::Bf16), input)
    }

    pub fn joined(
        builder: &mut Builder,
        parts: &[&model::Linear],
        (join, output): (Join, Output),
        input: &mut Input,
    ) -> Result<Self> {
        let site = builder.site(|| Copies::one(parts), output);
        // Updates come before the activation, so the matmul leaves that to the site.
        let output = if site.is_some() { Output::Bf16 } else { output };
        let linear = builder.joined(parts, (join, output))?;
        let x = input.rows(builder, linear.matrix.format.input())?;
        let site = site.map(|site| input.rows(builder, Operand::Bf16).map(|x| (site, x)));
        Ok(Self { linear, x, site: site.transpose()? })
    }

    /// The bias is left to the kernel that reads `out`.
    pub fn run(&self, pass: &Pass, out: Address) -> Result<()> {
        self.multiply(pass, out)?;
        self.site.iter().try_for_each(|(site, x)| pass.adapt_gemm(site, x.address(), out))
    }

    /// For a gate and its up. `gate_up` is scratch for when the matmul does not activate them itself.
    pub fn run_and_activate(
        &self,
        pass: &Pass,
        activation: Activation,
        gate_up: Address,
        out: Address,
    ) -> Result<()> {
        let (Pass { stream, gemm, .. }, linear) = (pass, &self.linear);
        let Some((site, x)) = &self.site else {
            let (rows, x) = (pass.rows(), self.x.address());
            return gemm.multiply_and_activate(stream, rows, x, (linear, activation), gate_up, out);
        };
        self.multiply(pass, gate_up)?;
        pass.shrink_beside_gemm(site, x.address())?;
        site.activate(stream, pass.tiles(site), (gate_up, linear.bias_address()), activation, out)
    }

    fn multiply(&self, pass: &Pass, out: Address) -> Result<()> {
        let (x, w) = (self.x.address(), &self.linear.matrix);
        pass.gemm.multiply(pass.stream, pass.rows(), x, w, out, Output::Bf16)
    }
}

/// What adapters add to a [`Narrow`](crate::linear::Narrow).
pub struct NarrowSite(Option<Site>);

impl NarrowSite {
    pub fn new(builder: &mut Builder, parts: &[&model::Linear]) -> Self {
        Self(builder.site(|| Copies::one(parts), Output::F32))
    }

    pub fn is_adapted(&self) -> bool {
        self.0.is_some()
    }

    /// Follows the matmul of `x`, whose rows of outputs start at `out` and are `stride` apart.
    pub fn run(&self, pass: &Pass, x: Address, out: Address, stride: usize) -> Result<()> {
        let adapt = |site: &Site| pass.adapt(site, site.input(x), Strided::rows(out, stride));
        self.0.iter().try_for_each(adapt)
    }
}
