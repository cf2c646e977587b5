//! The workloads that published figures are measured with.

use serde_json::{Value, json};

use crate::{Goal, ImageSize, Length, Load, Loads, Workload};

/// The longest answer in the round before the measured ones.
const WARM_UP_TOKENS: u32 = 8;
/// The clients of that round, if the measured loop is open.
const WARM_UP_CLIENTS: u32 = 8;
/// At each rate of an open loop.
const OPEN_LOOP_CONVERSATIONS: u64 = 200;
/// 48 GiB of Llama 8B's keys and values.
const TIERS_TOKENS: u64 = 384 << 10;

/// A workload with a fixed number of conversations, so that every server does the same work.
#[derive(Clone, Debug, PartialEq)]
pub struct Named {
    pub name: &'static str,
    pub workload: Workload,
    pub loads: Loads,
    /// Measured conversations for each client of a closed loop.
    pub rounds: u32,
    pub goal: Goal,
}

impl Named {
    pub fn all() -> Vec<Self> {
        let varied = |prompt_tokens, output_tokens| Workload {
            prompt_tokens,
            output_tokens,
            ..Workload::default()
        };
        let fixed = |prompt, output| varied(Length::exactly(prompt), Length::exactly(output));
        let median = |tokens| Length::log_normal(tokens).expect("it is in range");
        let sampled = |greedy| Workload { temperature: 0.8, top_p: Some(0.95), ..greedy };
        let parallel = Workload { n: Some(8), logprobs: Some(1), ..sampled(fixed(4000, 128)) };
        let image = Some(ImageSize { width: 1000, height: 1000 });
        let passages = Workload { prompt_tokens: median(62), ..Workload::default() };
        let requests: [(_, _, &[u32], _); _] = [
            ("single", fixed(128, 256), &[1], 4),
            ("few", fixed(512, 256), &[8], 3),
            ("chat", fixed(1024, 256), &[32], 3),
            ("sampled", sampled(fixed(1024, 256)), &[32], 3),
            ("schema", Workload { json_schema: Some(catalogue()), ..fixed(1024, 256) }, &[32], 3),
            ("batch", fixed(1000, 1000), &[128], 1),
            ("burst", fixed(128, 128), &[256], 4),
            ("prefill", fixed(8000, 1), &[1], 8),
            ("mixed", varied(median(600), median(150)), &[16, 64, 192], 4),
            ("shared-prefix", Workload { prefix_tokens: 8000, ..fixed(100, 128) }, &[40], 4),
            ("parallel", parallel, &[10], 2),
            ("documents", fixed(12_000, 100), &[4], 3),
            ("image", Workload { image, ..fixed(32, 1) }, &[1], 16),
            ("embed", Workload { embed: Some(32), ..passages }, &[16], 32),
        ];
        let requests = requests.map(|(name, workload, clients, rounds)| {
            let loads = Loads::Clients(clients.into());
            Self { name, workload, loads, rounds, goal: Goal::default() }
        });
        let agents = |name, think_millis, loads| {
            let turn_tokens = Length::exactly(256);
            let workload = Workload { turns: 6, turn_tokens, think_millis, ..fixed(8000, 128) };
            let goal =
                Goal { ttft_millis: Some(2000), tpot_millis: Some(40), latency_millis: None };
            Self { name, workload, loads, rounds: 5, goal }
        };
        let conversations = [
            agents("agents", 500, Loads::Rates(vec![8.0, 16.0])),
            // With long pauses, most conversations are idle at any moment, and can leave the GPU.
            agents("tiers", 4000, Loads::WorkingSet(TIERS_TOKENS)),
        ];
        requests.into_iter().chain(conversations).collect()
    }

    /// How many conversations are measured at `load`.
    pub fn conversations(&self, load: Load) -> u64 {
        match load {
            Load::Clients(clients) => u64::from(clients) * u64::from(self.rounds),
            Load::Rate(_) => OPEN_LOOP_CONVERSATIONS,
        }
    }

    /// The unmeasured round before `load`: short conversations, and the clients that have one each.
    pub fn warm_up(&self, load: Load) -> (Workload, u32) {
        let workload = Workload {
            output_tokens: self.workload.output_tokens.at_most(WARM_UP_TOKENS),
            turns: self.workload.turns.min(2),
            think_millis: 0,
            ..self.workload.clone()
        };
        (workload, if let Load::Clients(clients) = load { clients } else { WARM_UP_CLIENTS })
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
