//! `--speculative-config`: which drafter guesses, how far, and what the executor needs for it.

use std::ops::RangeInclusive;
use std::str::FromStr;

use baton_core::{SchedulerConfig, SpeculationLimits, TREE_DEPTH_MAX, TREE_NODES_MAX};
use baton_engine::{DraftPolicy, DrafterInfo, LookaheadConfig, Ngram, StepCost};
use serde_json::{Map, Value};

const METHODS: &str = "ngram, lookahead, draft_model, eagle3 or mtp";
const DRAFTS: RangeInclusive<u32> = 1..=TREE_DEPTH_MAX as u32 - 1;
/// A longer match is no better a guide, and makes the search for one slower.
const MATCHES: RangeInclusive<u32> = 1..=64;

#[derive(Clone, Debug, PartialEq)]
pub struct SpeculativeConfig {
    pub(crate) method: Method,
    adaptive: bool,
    running_max: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Method {
    Ngram(Ngram),
    Lookahead(LookaheadConfig),
    Model { kind: ModelKind, drafts: u32 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum ModelKind {
    DraftModel(Checkpoint),
    Eagle3(Checkpoint),
    /// Its weights are among the target's.
    Mtp,
}

/// A folder, or a repository of the Hub.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub model: String,
    pub revision: Option<String>,
}

impl SpeculativeConfig {
    /// The shape of its trees, which is known before any model is loaded.
    fn trees(&self) -> DrafterInfo {
        match &self.method {
            Method::Ngram(ngram) => DrafterInfo::chain(ngram.drafts_max),
            Method::Lookahead(lookahead) => lookahead.info(),
            Method::Model { drafts, .. } => DrafterInfo::chain(*drafts),
        }
    }

    /// The most tokens in one sequence's row.
    pub fn row_tokens(&self) -> u32 {
        self.trees().row_tokens()
    }

    pub fn limits(&self, scheduler: &SchedulerConfig) -> SpeculationLimits {
        self.trees().limits(scheduler, self.running_max)
    }

    pub fn policy(&self, cost: StepCost) -> DraftPolicy {
        DraftPolicy { adapt_to: self.adaptive.then_some(cost), running_max: self.running_max }
    }
}

impl FromStr for SpeculativeConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let object =
            serde_json::from_str(text).map_err(|why| format!("expected a JSON object: {why}"))?;
        let mut keys = Keys { left: object, known: Vec::new() };
        // As in vLLM, a model alone is a draft model, and `ngram` may stand in its place.
        let named = keys.text("method")?;
        let is_ngram =
            matches!(keys.left.get("model").and_then(Value::as_str), Some("ngram" | "[ngram]"));
        let name = match named.as_deref() {
            None | Some("ngram") if is_ngram => {
                keys.left.remove("model");
                "ngram"
            }
            Some(name) => name,
            None if keys.left.contains_key("model") => "draft_model",
            None => return Err(format!("`method` is missing; it is one of {METHODS}")),
        };
        let drafts = keys.count("num_speculative_tokens", DRAFTS)?;
        let model = |kind, default| Method::Model { kind, drafts: drafts.unwrap_or(default) };
        let method = match name {
            "ngram" => Method::Ngram(keys.ngram(drafts.unwrap_or(4))?),
            "lookahead" => Method::Lookahead(keys.lookahead(drafts.unwrap_or(2))?),
            "draft_model" => model(ModelKind::DraftModel(keys.checkpoint(name)?), 4),
            "eagle3" => model(ModelKind::Eagle3(keys.checkpoint(name)?), 3),
            "mtp" | "mimo_mtp" | "qwen3_next_mtp" | "qwen3_5_mtp" | "nemotron_h_mtp"
            | "deepseek_mtp" | "glm4_moe_mtp" | "glm4_moe_lite_mtp" => model(ModelKind::Mtp, 3),
            _ => return Err(format!("the method {name:?} is not supported; use {METHODS}")),
        };
        let adaptive = keys.flag("adaptive")?.unwrap_or(true);
        let running_max = keys.count("disable_by_batch_size", 1..=u32::MAX)?;
        keys.left.retain(|key, value| {
            let is_idle = key == "draft_tensor_parallel_size" && *value == 1;
            !is_idle && !value.is_null()
        });
        match keys.left.keys().next() {
            Some(key) => {
                Err(format!("{name} has no key {key:?}; its keys are {}", keys.known.join(", ")))
            }
            None => Ok(Self { method, adaptive, running_max }),
        }
    }
}

/// The keys that have not been read yet, and the names that have been asked for.
struct Keys {
    left: Map<String, Value>,
    known: Vec<&'static str>,
}

impl Keys {
    fn take<T>(
        &mut self,
        key: &'static str,
        wanted: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        self.known.push(key);
        let value = self.left.remove(key).filter(|value| !value.is_null());
        let read = |value| read(&value).ok_or(format!("`{key}` is {value}, but must be {wanted}"));
        value.map(read).transpose()
    }

    fn text(&mut self, key: &'static str) -> Result<Option<String>, String> {
        self.take(key, "a name", |value| value.as_str().filter(|x| !x.is_empty()).map(String::from))
    }

    fn flag(&mut self, key: &'static str) -> Result<Option<bool>, String> {
        self.take(key, "true or false", Value::as_bool)
    }

    fn count(
        &mut self,
        key: &'static str,
        range: RangeInclusive<u32>,
    ) -> Result<Option<u32>, String> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.take(key, &wanted, |value| {
            value.as_u64()?.try_into().ok().filter(|x| range.contains(x))
        })
    }

    fn checkpoint(&mut self, method: &str) -> Result<Checkpoint, String> {
        let missing = format!("{method} needs `model`: a folder, or a repository of the Hub");
        Ok(Checkpoint {
            model: self.text("model")?.ok_or(missing)?,
            revision: self.text("revision")?,
        })
    }

    fn ngram(&mut self, drafts_max: u32) -> Result<Ngram, String> {
        let min = self.count("prompt_lookup_min", MATCHES)?;
        let match_max =
            self.count("prompt_lookup_max", MATCHES)?.unwrap_or(min.unwrap_or(0).max(4));
        let match_min = min.unwrap_or(match_max.min(2));
        if match_min > match_max {
            return Err(format!(
                "`prompt_lookup_min` is {match_min}, above `prompt_lookup_max` of {match_max}"
            ));
        }
        Ok(Ngram { drafts_max, match_min, match_max })
    }

    fn lookahead(&mut self, drafts: u32) -> Result<LookaheadConfig, String> {
        let nodes = 1..=TREE_NODES_MAX as u32;
        let config = LookaheadConfig {
            window: self.count("window", nodes.clone())?.unwrap_or(4),
            ngram: drafts + 1,
            guesses: self.count("guesses", nodes)?.unwrap_or(4),
            pool_from_text: self.flag("pool_from_text")?.unwrap_or(true),
        };
        let (tokens, depth) = (config.info().row_tokens(), config.depth());
        if tokens as usize > TREE_NODES_MAX {
            return Err(format!(
                "(window + guesses) * num_speculative_tokens is {tokens}, but a step verifies at most \
                 {TREE_NODES_MAX} tokens of a request; lower one of them"
            ));
        }
        if !DRAFTS.contains(&depth) {
            return Err(format!(
                "the window reaches {depth} tokens ahead, and the most is {}; lower `window` or \
                 `num_speculative_tokens`",
                DRAFTS.end()
            ));
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `want` is the method, or a part of the error.
    #[track_caller]
    fn check(config: Value, want: Result<Method, &str>) {
        match (config.to_string().parse::<SpeculativeConfig>(), want) {
            (Ok(got), Ok(want)) => assert_eq!(got.method, want),
            (Err(got), Err(want)) => assert!(got.contains(want), "{got}"),
            (got, want) => panic!("got {got:?}, want {want:?}"),
        }
    }

    #[test]
    fn keys_have_defaults_and_vllm_spellings_work() {
        let ngram = |drafts_max, match_min, match_max| {
            Ok(Method::Ngram(Ngram { drafts_max, match_min, match_max }))
        };
        check(json!({"method": "ngram", "revision": null}), ngram(4, 2, 4));
        check(json!({"model": "[ngram]", "num_speculative_tokens": 5}), ngram(5, 2, 4));
        check(json!({"method": "ngram", "prompt_lookup_max": 1}), ngram(4, 1, 1));
        check(json!({"method": "ngram", "prompt_lookup_min": 6}), ngram(4, 6, 6));
        let lookahead = LookaheadConfig { window: 4, ngram: 3, guesses: 4, pool_from_text: true };
        check(json!({"method": "lookahead"}), Ok(Method::Lookahead(lookahead)));
        let kind = ModelKind::DraftModel(Checkpoint { model: "m".into(), revision: None });
        check(
            json!({"model": "m", "draft_tensor_parallel_size": 1}),
            Ok(Method::Model { kind, drafts: 4 }),
        );
        for name in
            ["mtp", "mimo_mtp", "qwen3_next_mtp", "qwen3_5_mtp", "nemotron_h_mtp", "deepseek_mtp"]
        {
            check(json!({"method": name}), Ok(Method::Model { kind: ModelKind::Mtp, drafts: 3 }));
        }
    }

    #[test]
    fn a_refusal_names_the_key_and_what_it_takes() {
        check(json!([]), Err("expected a JSON object"));
        check(json!({}), Err("`method` is missing"));
        check(json!({"method": "medusa"}), Err("\"medusa\" is not supported; use ngram"));
        check(json!({"method": "eagle3"}), Err("eagle3 needs `model`"));
        check(json!({"method": "eagle3", "model": ""}), Err("`model` is \"\", but must be a name"));
        check(
            json!({"method": "mtp", "model": "m"}),
            Err("mtp has no key \"model\"; its keys are"),
        );
        check(json!({"model": "m", "draft_tensor_parallel_size": 2}), Err("no key \"draft_tensor"));
        check(json!({"method": "ngram", "window": 4}), Err("prompt_lookup_min"));
        check(json!({"method": "ngram", "adaptive": 0}), Err("true or false"));
        check(json!({"method": "ngram", "disable_by_batch_size": 0}), Err("from 1 to"));
        check(
            json!({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}),
            Err("above"),
        );
        for drafts in [json!(0), json!(32), json!(-1), json!(2.5), json!("4"), json!(1u64 << 32)] {
            check(
                json!({"method": "ngram", "num_speculative_tokens": drafts}),
                Err("from 1 to 31"),
            );
        }
        check(json!({"method": "lookahead", "guesses": 61}), Err("is 130"));
        check(json!({"method": "lookahead", "window": 32}), Err("32 tokens ahead"));
    }
}
