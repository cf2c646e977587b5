//! The drafters, and the check that none changes an answer, which runs on every device.

use std::path::Path;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::http::COMPLETIONS;
use crate::models::fixture;
use crate::states::state_tokens;
use crate::{Server, eventually, merged};

pub const ACCEPTED: &str = "baton_speculative_accepted_tokens_total";
const TREES: &str = "baton_speculative_drafts_total";
const CONTEXT: usize = 1024;
const OUTPUT: usize = 24;
const STOP_SEEDS_MAX: usize = 100;
const LETTERS: [&str; 3] = ["a", "e", "o"];

#[derive(Clone, Debug)]
pub struct Drafter {
    /// The tiny model that it drafts for.
    pub target: &'static str,
    pub config: Value,
}

/// One for each method. No target has a window, which would keep the checks from filling its pool.
pub fn drafters() -> Vec<Drafter> {
    let rows = [
        ("qwen3-moe", json!({"method": "ngram", "prompt_lookup_min": 1})),
        ("granite", json!({"method": "lookahead", "num_speculative_tokens": 3})),
        ("llama", json!({"method": "draft_model", "model": fixture("qwen3")})),
        ("llama", json!({"method": "eagle3", "model": fixture("llama-eagle3")})),
        ("mimo", json!({"method": "mtp", "num_speculative_tokens": 2})),
    ];
    rows.into_iter().map(|(target, config)| Drafter { target, config }).collect()
}

/// The flag for `config`, with drafts of full length whatever they cost.
pub fn pinned(config: &Value) -> String {
    format!("--speculative-config {}", merged(config.clone(), json!({"adaptive": false})))
}

/// Requests whose answers have only three tokens, so that any drafter is often right.
pub struct Letters(pub [u32; 3]);

impl Letters {
    pub async fn of(server: &Server) -> Self {
        let mut ids = [0; 3];
        for (id, letter) in ids.iter_mut().zip(LETTERS) {
            let body = json!({"prompt": letter, "add_special_tokens": false});
            *id = server.http.call("/tokenize", &body).await["tokens"][0].as_u64().unwrap() as u32;
        }
        Self(ids)
    }

    pub fn prompt(&self, seed: usize, len: usize) -> Vec<u32> {
        let next = |x: &usize| Some((x * 1103 + 12345) % 65521);
        let noise = std::iter::successors(Some(seed), next).skip(1);
        noise.map(|x| self.0[x % 3]).take(len).collect()
    }

    /// Greedy, sampled, or sampled with penalties, by its seed.
    pub fn request(&self, seed: usize, prompt_len: usize, more: Value) -> Value {
        let bias = self.0.iter().map(|id| (id.to_string(), json!(100)));
        let body = json!({"prompt": self.prompt(seed, prompt_len), "max_tokens": OUTPUT, "seed": seed,
            "logprobs": 2, "logit_bias": Value::Object(bias.collect())});
        let sampling = match seed % 3 {
            0 => json!({"temperature": 0, "frequency_penalty": 0.7}),
            1 => json!({"temperature": 2}),
            _ => json!({"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 0.5}),
        };
        merged(merged(body, sampling), more)
    }
}

/// All of an answer that must not depend on how it was computed.
pub async fn answer(server: &Server, body: &Value) -> Value {
    let mut reply = server.http.call(COMPLETIONS, body).await;
    json!({"choices": reply["choices"].take(), "tokens": reply["usage"]["completion_tokens"]})
}

struct Pair {
    plain: Server,
    speculating: Server,
    letters: Letters,
}

/// Expects the tokens, text, log-probabilities and usage of a plain server from one that
/// speculates with `config`. `flags` are for both.
pub async fn check_same_answers(model: &Path, config: &Value, flags: &str) {
    let both = format!("{flags} --max-model-len {CONTEXT}");
    let plain = format!("{both} --kv-cache-tokens 8K --no-enable-prefix-caching --enforce-eager");
    let plain = Server::serve(model, &plain).await;
    let pool_tokens = CONTEXT as u32 + 256 + 3 * state_tokens(&plain).await;
    let config = merged(config.clone(), json!({"disable_by_batch_size": 3}));
    let limits =
        format!("--kv-cache-tokens {pool_tokens} --max-num-seqs 4 --max-num-batched-tokens 40");
    let speculating = Server::serve(model, &format!("{both} {limits} {}", pinned(&config))).await;
    let pair = Pair { letters: Letters::of(&plain).await, plain, speculating };
    println!("{config} for {}", model.display());
    pair.check_sampling().await;
    pair.check_ends().await;
    pair.check_cache_and_preemption().await;
    pair.check_switching().await;
}

impl Pair {
    async fn check(&self, body: &Value) -> Value {
        let (want, got) = tokio::join!(answer(&self.plain, body), answer(&self.speculating, body));
        assert_eq!(got, want, "{body}");
        got
    }

    /// Once the last request has left no page behind.
    async fn metric(&self, name: &str) -> u64 {
        self.speculating.wait_until_idle().await;
        self.speculating.http.metric(name).await as u64
    }

    async fn check_sampling(&self) {
        let schema = json!({"type": "array", "items": {"type": "boolean"}, "maxItems": 4});
        let free = [
            json!({"temperature": 0, "frequency_penalty": 0}),
            json!({"temperature": 1}),
            json!({"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.2, "echo": true}),
            json!({"structured_outputs": {"json": schema}, "max_tokens": 60, "ignore_eos": false}),
        ];
        for (seed, settings) in free.into_iter().enumerate() {
            let settings = merged(json!({"logit_bias": {}, "ignore_eos": true}), settings);
            let bodies = [settings, json!({})].map(|more| self.letters.request(seed, 30, more));
            join_all(bodies.iter().map(|body| self.check(body))).await;
        }
        assert!(self.metric(ACCEPTED).await > 0, "no draft was accepted");
    }

    /// Each kind of end comes at many places of an answer, and so inside accepted runs.
    async fn check_ends(&self) {
        let uncut =
            async || self.metric(ACCEPTED).await + self.speculating.wait_until_idle().await.steps;
        let mut stops_inside_a_run = 0;
        for seed in 0..STOP_SEEDS_MAX {
            let stop = json!({"stop_token_ids": [self.letters.0[seed / 3 % 3]], "min_tokens": 1 + seed % 4});
            let before = uncut().await;
            let got = self.check(&self.letters.request(seed, 30, stop)).await;
            stops_inside_a_run +=
                u64::from(uncut().await - before > got["tokens"].as_u64().unwrap());
            if stops_inside_a_run == 3 {
                break;
            }
        }
        assert!(stops_inside_a_run > 0, "no stop token came inside an accepted run");

        let whole = self.check(&self.letters.request(1, 30, json!({}))).await;
        let text = whole["choices"][0]["text"].as_str().unwrap();
        for end in 2..OUTPUT {
            let got =
                self.check(&self.letters.request(1, 30, json!({"stop": [text[..end]]}))).await;
            assert_eq!(
                (&got["tokens"], &got["choices"][0]["finish_reason"]),
                (&json!(end), &json!("stop"))
            );
        }
        for tokens in 1..=6 {
            let limited = self.letters.request(tokens, 30, json!({"max_tokens": tokens}));
            let mut filling = self.letters.request(tokens, 0, json!({"max_tokens": tokens}));
            filling["prompt"] = self.letters.prompt(0, CONTEXT - tokens).into();
            for body in [limited, filling] {
                let got = self.check(&body).await;
                assert_eq!(
                    (&got["tokens"], &got["choices"][0]["finish_reason"]),
                    (&json!(tokens), &json!("length"))
                );
            }
        }
    }

    async fn check_cache_and_preemption(&self) {
        let body = self.letters.request(1, 100, json!({}));
        self.check(&body).await;
        let before = self.metric("baton_prefill_tokens_total").await;
        self.check(&body).await;
        assert!(self.metric("baton_prefill_tokens_total").await - before <= 20, "the cache missed");

        // The three prompts fit the pool together, and their answers do not.
        eventually("a request is preempted", async || {
            let salt = self.speculating.wait_until_idle().await.steps as usize;
            let prompts = [0, 1, 2].map(|index| self.letters.prompt(salt + index, 390));
            self.check(&self.letters.request(2, 0, json!({"prompt": prompts, "max_tokens": 120})))
                .await;
            (self.metric("baton_preemptions_total").await > 0).then_some(())
        })
        .await;
    }

    /// During one long prefill, short requests push the batch past its limit and then end. The last
    /// prompt waits for their slots and outlasts the first, so it has room for drafts and a drafter
    /// that has not fallen behind.
    async fn check_switching(&self) {
        eventually("speculation has been off during a prefill", async || {
            let salt = self.speculating.wait_until_idle().await.steps as usize;
            let prompts = [700, 20, 20, 20, 400].map(|len| self.letters.prompt(salt + len, len));
            let body = |prompt: Value| {
                self.letters.request(1, 0, json!({"prompt": prompt, "max_tokens": 12}))
            };
            let before = self.metric(TREES).await;
            self.check(&body(json!(prompts))).await;
            let together = self.metric(TREES).await - before;
            for prompt in &prompts {
                self.check(&body(json!(prompt))).await;
            }
            let alone = self.metric(TREES).await - before - together;
            println!("{together} trees together, {alone} one by one");
            (0 < together && together < alone).then_some(())
        })
        .await;
    }
}
