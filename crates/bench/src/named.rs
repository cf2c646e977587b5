//! The workloads that published figures are measured with.

use serde_json::{Value, json};

use crate::{Length, Workload};

/// The longest answer in the round before the measured ones.
const WARM_UP_TOKENS: u32 = 8;

/// A closed loop with a fixed number of requests, so that every server does the same work.
#[derive(Clone, Debug)]
pub struct Named {
    pub name: &'static str,
    pub workload: Workload,
    /// One level of load for each.
    pub clients: &'static [u32],
    /// Measured requests for each client.
    pub rounds: u32,
}

impl Named {
    pub fn all() -> Vec<Self> {
        let varied = |prompt_tokens, output_tokens| Workload {
            prompt_tokens,
            output_tokens,
            ..Workload::default()
        };
        let fixed = |prompt, output| varied(Length::exactly(prompt), Length::exactly(output));
        let sampled = |greedy| Workload { temperature: 0.8, top_p: Some(0.95), ..greedy };
        let parallel = Workload { n: Some(8), logprobs: Some(1), ..sampled(fixed(4000, 128)) };
        let all: [(_, _, &[u32], _); _] = [
            ("single", fixed(128, 256), &[1], 4),
            ("few", fixed(512, 256), &[8], 3),
            ("chat", fixed(1024, 256), &[32], 3),
            ("sampled", sampled(fixed(1024, 256)), &[32], 3),
            ("schema", Workload { json_schema: Some(catalogue()), ..fixed(1024, 256) }, &[32], 3),
            ("batch", fixed(1000, 1000), &[128], 1),
            ("burst", fixed(128, 128), &[256], 4),
            ("prefill", fixed(8000, 1), &[1], 8),
            ("mixed", varied(Length::log_normal(600), Length::log_normal(150)), &[16, 64, 192], 4),
            ("shared-prefix", Workload { prefix_tokens: 8000, ..fixed(100, 128) }, &[40], 4),
            ("parallel", parallel, &[10], 2),
            ("documents", fixed(12_000, 100), &[4], 3),
        ];
        all.map(|(name, workload, clients, rounds)| Self { name, workload, clients, rounds }).into()
    }
}

impl Workload {
    /// The same with short answers, for a round that is not measured.
    pub fn warm_up(&self) -> Self {
        Self { output_tokens: self.output_tokens.at_most(WARM_UP_TOKENS), ..self.clone() }
    }
}

/// Its strings are bounded, so that even a random model moves through the structure. It has so many
/// items that no answer is complete within the workload's tokens.
fn catalogue() -> Value {
    let record = |properties: Value| {
        let required = Vec::from_iter(properties.as_object().into_iter().flat_map(|it| it.keys()));
        json!({
            "type": "object", "properties": properties, "required": required,
            "additionalProperties": false,
        })
    };
    let product = record(json!({
        "sku": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
        "name": {"type": "string", "maxLength": 40},
        "description": {"type": "string", "maxLength": 200},
        "category": {"enum": ["books", "clothing", "electronics", "garden", "toys"]},
        "price_cents": {"type": "integer", "minimum": 0, "maximum": 1_000_000},
        "in_stock": {"type": "boolean"},
        "released": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 4},
    }));
    record(json!({"products": {"type": "array", "items": product, "minItems": 20}}))
}
