//! Reads a mixture of experts from a config, and takes its tensors.

use serde_json::json;

use super::{MLP_PROJECTIONS, Module};
use crate::{
    Activation, ExpertGroups, Linear, Mlp, Moe, Result, Router, Scoring, TransposedWeight, Weight,
    config::Config,
};

/// `transformers` takes either for the other.
const COUNT_KEYS: [&str; 2] = ["num_local_experts", "num_experts"];
/// An expert that every token goes to, which related families have.
const SHARED_EXPERT_KEYS: [&str; 2] =
    ["shared_expert_intermediate_size", "shared_intermediate_size"];

#[derive(Clone, Copy)]
pub(crate) struct ExpertSizes {
    pub count: usize,
    top_k: usize,
    pub inner: usize,
}

/// A [`Moe`] without its tensors.
#[derive(Clone)]
pub(crate) struct Experts {
    sizes: ExpertSizes,
    pub normalize: bool,
    /// As checkpoints are published, and as other tools save them.
    layouts: [ExpertLayout; 2],
}

/// The names of a mixture's tensors within its layer.
#[derive(Clone, Copy)]
pub(crate) enum ExpertLayout {
    /// `{experts}.{index}.{projection}.weight`, for the gate, up and down projections.
    Separate { router: &'static str, experts: &'static str, projections: [&'static str; 3] },
    /// `[experts, 2 * intermediate, hidden]` with the gate first, and
    /// `[experts, hidden, intermediate]`. Qwen3-VL is published with both transposed.
    Fused { router: &'static str, gate_up: &'static str, down: &'static str },
}

impl ExpertLayout {
    /// How `transformers` 5 holds most families' experts.
    pub const FUSED_IN_MLP: Self = Self::Fused {
        router: "mlp.gate",
        gate_up: "mlp.experts.gate_up_proj",
        down: "mlp.experts.down_proj",
    };

    /// As Mixtral is published.
    pub const AS_MIXTRAL: Self = Self::Separate {
        router: "block_sparse_moe.gate",
        experts: "block_sparse_moe.experts",
        projections: ["w1", "w3", "w2"],
    };

    fn is_stored_in(self, layer: &Module) -> bool {
        match self {
            Self::Separate { experts, projections: [gate, ..], .. } => {
                layer.checkpoint.has_weight(&layer.full_name(&format!("{experts}.0.{gate}.weight")))
            }
            Self::Fused { gate_up, .. } => layer.has(gate_up),
        }
    }
}

impl ExpertSizes {
    /// The keys are those of an expert's intermediate size, and of how many a token goes to.
    pub fn read(config: &Config, size_key: &str, top_k_key: &str) -> Result<Self> {
        for key in SHARED_EXPERT_KEYS {
            config.refuse_unless(key, &[json!(0)])?;
        }
        Self::routed(config, expert_count(config)?, size_key, top_k_key)
    }

    /// The same for `count` experts, in a family that takes its shared expert itself.
    pub fn routed(config: &Config, count: usize, size_key: &str, top_k_key: &str) -> Result<Self> {
        let top_k = config.required_size(top_k_key)?;
        if top_k > count {
            let problem = format!("`{top_k_key}` is {top_k} but there are only {count} experts");
            return Err(config.invalid(problem));
        }
        Ok(Self { count, top_k, inner: config.required_size(size_key)? })
    }

    /// `None` if a token may choose among all experts.
    pub fn groups(self, config: &Config) -> Result<Option<ExpertGroups>> {
        let count = config.size("n_group")?.unwrap_or(1);
        let kept = config.size("topk_group")?.unwrap_or(count);
        if kept == count {
            return Ok(None);
        }
        let (experts, size) = (self.count, self.count / count);
        if kept > count || size < 2 || size * count != experts || kept * size < self.top_k {
            return Err(config.invalid(format!(
                "`n_group` is {count} and `topk_group` is {kept}, but the {experts} experts must \
                 form equal groups of at least 2, and the kept groups must hold at least {}",
                self.top_k
            )));
        }
        Ok(Some(ExpertGroups { count, kept }))
    }

    /// Takes the router `name`, which normalizes the chosen weights.
    pub fn router(self, layer: &Module, name: &str, bias: bool) -> Result<Router> {
        Ok(Router {
            norm: None,
            linear: layer.linear(name, [self.count, layer.config.hidden_size], bias)?,
            scoring: Scoring::Softmax,
            groups: None,
            top_k: self.top_k,
            normalize: true,
            expert_scales: None,
        })
    }
}

impl Experts {
    /// The keys are those of [`ExpertSizes::read`]. The chosen weights are normalized.
    pub fn read(
        config: &Config,
        size_key: &str,
        top_k_key: &str,
        layouts: [ExpertLayout; 2],
    ) -> Result<Self> {
        let sizes = ExpertSizes::read(config, size_key, top_k_key)?;
        Ok(Self { sizes, normalize: true, layouts })
    }

    /// Stored as Qwen's are. The chosen weights are normalized.
    pub fn as_qwen(sizes: ExpertSizes) -> Self {
        let separate = ExpertLayout::Separate {
            router: "mlp.gate",
            experts: "mlp.experts",
            projections: MLP_PROJECTIONS,
        };
        Self { sizes, normalize: true, layouts: [separate, ExpertLayout::FUSED_IN_MLP] }
    }

    pub fn take(&self, layer: &Module, activation: Activation) -> Result<Moe> {
        let [published, other] = self.layouts;
        let layout = if other.is_stored_in(layer) { other } else { published };
        let experts = match layout {
            ExpertLayout::Separate { experts, projections, .. } => (0..self.sizes.count)
                .map(|index| layer.child(&format!("{experts}.{index}")))
                .map(|expert| expert.mlp_named(projections, self.sizes.inner, activation, false))
                .collect::<Result<_>>()?,
            ExpertLayout::Fused { gate_up, down, .. } => {
                self.take_fused(layer, gate_up, down, activation)?
            }
        };
        let (ExpertLayout::Separate { router, .. } | ExpertLayout::Fused { router, .. }) = layout;
        let router =
            Router { normalize: self.normalize, ..self.sizes.router(layer, router, false)? };
        Ok(Moe { router, experts, shared: None })
    }

    /// Records the experts one by one, as if they were stored separately.
    fn take_fused(
        &self,
        layer: &Module,
        gate_up: &str,
        down: &str,
        activation: Activation,
    ) -> Result<Vec<Mlp>> {
        let (ExpertSizes { count, inner, .. }, hidden) = (self.sizes, layer.config.hidden_size);
        let checkpoint = layer.checkpoint;
        let is_transposed = |name, [count, outputs, inputs]: [usize; 3]| {
            outputs != inputs
                && checkpoint.has_shape(&layer.full_name(name), &[count, inputs, outputs])
        };
        // At most one of the two is square.
        let is_transposed = is_transposed(gate_up, [count, 2 * inner, hidden])
            || is_transposed(down, [count, hidden, inner]);
        let stack = |name, shape @ [count, outputs, inputs]: [usize; 3]| -> Result<Vec<Weight>> {
            let name = layer.full_name(name);
            if is_transposed {
                let stack = checkpoint.tensor(&name, &[count, inputs, outputs])?;
                let entry = |index| Weight::Transposed(TransposedWeight::new(stack.entry(index)));
                return Ok((0..count).map(entry).collect());
            }
            let stack = checkpoint.unrecorded_weight(&name, &shape)?;
            Ok((0..count).map(|index| stack.entry(index)).collect())
        };
        let gate_up = stack(gate_up, [count, 2 * inner, hidden])?;
        let down = stack(down, [count, hidden, inner])?;
        let linear = |index, projection, of: &Weight, rows| {
            let weight = match of {
                // Its whole stack is in the record.
                Weight::Transposed(weight) => Weight::Transposed(weight.view(rows)),
                weight => checkpoint.record(weight.rows(rows)),
            };
            Linear::from(weight).named(&layer.full_name(&format!("experts.{index}.{projection}")))
        };
        let expert = |index: usize| Mlp {
            gate: Some(linear(index, "gate_proj", &gate_up[index], 0..inner)),
            up: linear(index, "up_proj", &gate_up[index], inner..2 * inner),
            down: linear(index, "down_proj", &down[index], 0..hidden),
            activation,
        };
        Ok((0..count).map(expert).collect())
    }
}

pub(crate) fn expert_count(config: &Config) -> Result<usize> {
    let [first, second] = COUNT_KEYS;
    match (config.size(first)?, config.size(second)?) {
        (Some(a), Some(b)) if a != b => {
            Err(config.invalid(format!("`{first}` is {a} but `{second}` is {b}; remove one")))
        }
        (a, b) => {
            a.or(b).ok_or_else(|| config.invalid(format!("`{first}` or `{second}` is missing")))
        }
    }
}
