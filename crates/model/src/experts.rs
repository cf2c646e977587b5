//! The part of `config.json` that describes a mixture of experts.

use crate::{
    ExpertsSpec, ModelError,
    family::{ExpertLayout, Experts},
    json::Fields,
};

/// `transformers` takes either for the other.
const COUNT_KEYS: [&str; 2] = ["num_local_experts", "num_experts"];
/// An expert that every token goes to, which related families have.
const SHARED_EXPERT_KEYS: [&str; 2] =
    ["shared_expert_intermediate_size", "shared_intermediate_size"];

pub(crate) struct ExpertsConfig {
    pub spec: ExpertsSpec,
    /// The indices of the layers that have experts; at least one.
    pub layers: Vec<usize>,
    pub layouts: [ExpertLayout; 2],
}

impl ExpertsConfig {
    /// `None` when the config makes every layer dense.
    pub fn read(
        fields: &Fields,
        family: Experts,
        num_layers: usize,
    ) -> Result<Option<Self>, ModelError> {
        for key in SHARED_EXPERT_KEYS {
            if fields.get::<u64>(key)?.is_some_and(|size| size > 0) {
                return Err(fields.unsupported(format!("`{key}`"), "use a checkpoint without it"));
            }
        }
        let count = count(fields)?;
        let top_k = fields.size("num_experts_per_tok", None)?;
        let top_k = top_k.unwrap_or(family.default_top_k as usize);
        if top_k > count {
            return Err(fields.invalid(format!(
                "`num_experts_per_tok` is {top_k} but there are only {count} experts"
            )));
        }
        let spec = ExpertsSpec {
            count,
            top_k,
            intermediate_size: fields.required_size(family.size_key)?,
            normalize: fields.is_on(family.normalize)?,
        };
        let mut layers: Vec<_> = (0..num_layers).collect();
        if family.dense_layers {
            let step = fields.size("decoder_sparse_step", None)?.unwrap_or(1);
            let dense: Vec<usize> = fields.get("mlp_only_layers")?.unwrap_or_default();
            layers.retain(|layer| (layer + 1).is_multiple_of(step) && !dense.contains(layer));
        }
        Ok((!layers.is_empty()).then_some(Self { spec, layers, layouts: family.layouts }))
    }
}

fn count(fields: &Fields) -> Result<usize, ModelError> {
    let [first, second] = COUNT_KEYS;
    match (fields.size(first, None)?, fields.size(second, None)?) {
        (Some(a), Some(b)) if a != b => {
            Err(fields.invalid(format!("`{first}` is {a} but `{second}` is {b}; remove one")))
        }
        (a, b) => {
            a.or(b).ok_or_else(|| fields.invalid(format!("`{first}` or `{second}` is missing")))
        }
    }
}
