//! Says what a model of an unknown type would need, as far as its config shows.

use serde_json::Value;

use super::{FAMILIES, WRAPPERS, bert};
use crate::{ModelError, config::Fields, quant::Quantization};

/// What no executor has, each with the keys that ask for it.
const BY_KEY: [(&str, &[&str]); 6] = [
    ("compressed attention", &["compress_ratios"]),
    ("chunked attention", &["attention_chunk_size"]),
    ("soft-capped attention scores", &["attn_logit_softcapping"]),
    ("hyper-connections", &["hc_mult"]),
    ("a clamped SwiGLU other than gpt-oss's", &["swiglu_limit"]),
    ("the KV cache of the model that it drafts for", &["backbone_hidden_size"]),
];

pub(super) fn model_type(file: &Fields, model_type: &str) -> ModelError {
    let text = file.object("text_config").ok().flatten();
    let asks_for = |key: &&str| {
        let value = text.as_ref().unwrap_or(file).get::<Value>(key).ok().flatten();
        value.is_some_and(|value| value != false && value != 0)
    };
    let by_key = BY_KEY.iter().filter(|(_, keys)| keys.iter().any(asks_for)).map(|(need, _)| *need);
    let mut needs: Vec<_> = by_key.map(str::to_owned).collect();
    needs.extend(Quantization::unsupported_format(file));
    if needs.is_empty() {
        needs.push("a family that describes its layers".into());
    }

    let families = FAMILIES.iter().map(|family| family.model_type);
    let mut known: Vec<_> = families.chain(WRAPPERS.iter().map(|x| x.model_type)).collect();
    known.extend(bert::model_types());
    known.sort_unstable();
    let remedy =
        format!("it would need {}. The supported types are {}", needs.join("; "), known.join(", "));
    file.unsupported(format!("`model_type` {model_type:?}"), remedy)
}
