//! One request for each feature, in the words of both APIs.

use baton_proto::v1::chat::ToolChoice;
use baton_proto::v1::generate_request::{Constraint, Input};
use baton_proto::v1::prompts::{Prompt, prompt};
use baton_proto::v1::{Chat, ChatMessage, GenerateRequest, Prompts, Sampling, Tool};
use baton_tests::merged;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

pub const MODEL: &str = "soak";
/// Holds two turns of any feature, even at a token for each byte.
pub const CONTEXT: u32 = 704;
pub const POOL_TOKENS_PER_CLIENT: u32 = 96;
const SHARED_PREFIXES: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Feature {
    Penalties,
    Chat,
    Schema,
    Regex,
    Tool,
    Logprobs,
    Echo,
    SeveralAnswers,
    StopStrings,
    SharedPrefix,
    /// Goes to the prefill worker.
    LongPrompt,
    /// Outgrows a KV pool, so that some of it is preempted.
    Crowd,
    Invalid,
}

impl Feature {
    pub const ALL: [Self; 13] = [
        Self::Penalties,
        Self::Chat,
        Self::Schema,
        Self::Regex,
        Self::Tool,
        Self::Logprobs,
        Self::Echo,
        Self::SeveralAnswers,
        Self::StopStrings,
        Self::SharedPrefix,
        Self::LongPrompt,
        Self::Crowd,
        Self::Invalid,
    ];
}

pub struct Ask {
    pub grpc: GenerateRequest,
    /// For the chat route if it has `messages`.
    pub http: Value,
}

impl Ask {
    /// Names, schemas and stop strings are new each time, so that a cache without a bound grows.
    pub fn draw(feature: Feature, clients: u32, rng: &mut ChaCha8Rng) -> Self {
        let (seed, temperature) = (rng.random::<u32>(), *[0.0, 0.75, 1.0].choose(rng).unwrap());
        let sampling = Sampling {
            seed: Some(seed.into()),
            temperature: Some(temperature),
            ..Sampling::default()
        };
        let grpc = GenerateRequest { sampling: Some(sampling), ..GenerateRequest::default() };
        let mut ask = Self { grpc, http: json!({"seed": seed, "temperature": temperature}) };
        ask.max_tokens(rng.random_range(4..32));
        let (text, name) = (words(rng, 4), format!("k{seed}"));
        let schema = json!({"type": "object", "properties": {&name: {"type": "boolean"}},
            "required": [name], "additionalProperties": false});
        if !matches!(feature, Feature::Chat | Feature::Tool) {
            ask.prompt(text.clone());
        }
        match feature {
            Feature::Penalties => {
                let sampling = ask.grpc.sampling.as_mut().unwrap();
                (sampling.top_k, sampling.top_p) = (Some(20), Some(0.75));
                (sampling.frequency_penalty, sampling.logit_bias) = (Some(0.5), [(70, 2.0)].into());
                ask.set(json!({"top_k": 20, "top_p": 0.75, "frequency_penalty": 0.5,
                    "logit_bias": {"70": 2}}));
            }
            Feature::Chat => ask.chat(text, Chat::default()),
            Feature::Schema => {
                ask.grpc.constraint = Some(Constraint::JsonSchema(schema.to_string()));
                ask.set(json!({"structured_outputs": {"json": schema}}));
                ask.max_tokens(64);
            }
            Feature::Regex => {
                let regex = format!("{name}-[0-9]{{2,9}}");
                ask.set(json!({"structured_outputs": {"regex": regex}}));
                ask.grpc.constraint = Some(Constraint::Regex(regex));
            }
            Feature::Tool => {
                let tool =
                    Tool { name: name.clone(), parameters: schema.to_string(), ..Tool::default() };
                ask.set(json!({"tools": [{"type": "function",
                    "function": {"name": name, "parameters": schema}}]}));
                let mut chat = Chat { tools: vec![tool], ..Chat::default() };
                if rng.random_bool(0.75) {
                    ask.set(
                        json!({"tool_choice": {"type": "function", "function": {"name": name}}}),
                    );
                    chat.tool_choice = Some(ToolChoice::ToolName(name));
                }
                ask.chat(text, chat);
                ask.max_tokens(80);
            }
            Feature::Logprobs => {
                ask.grpc.logprobs = Some(5);
                ask.set(json!({"logprobs": 5}));
            }
            Feature::Echo => {
                (ask.grpc.echo, ask.grpc.prompt_logprobs) = (true, Some(2));
                ask.set(json!({"echo": true, "logprobs": 2}));
            }
            Feature::SeveralAnswers => {
                ask.grpc.n = Some(3);
                ask.set(json!({"n": 3}));
            }
            Feature::StopStrings => {
                ask.grpc.stop = vec![name, words(rng, 1), "e".into(), "t".into()];
                ask.set(json!({"stop": ask.grpc.stop}));
            }
            Feature::SharedPrefix => {
                let which = rng.random_range(0..SHARED_PREFIXES);
                ask.prompt(words(&mut ChaCha8Rng::seed_from_u64(which), 20) + &text);
            }
            Feature::LongPrompt => {
                let count = rng.random_range(24..48);
                ask.prompt(words(rng, count));
            }
            Feature::Crowd => {
                let texts: Vec<_> = (0..clients).map(|_| words(rng, 4)).collect();
                ask.set(json!({"prompt": texts, "ignore_eos": true, "prompt_cache_key": name}));
                let item = |text| Prompt { input: Some(prompt::Input::Text(text)) };
                let items = texts.into_iter().map(item).collect();
                ask.grpc.input = Some(Input::Prompts(Prompts { items }));
                (ask.grpc.ignore_eos, ask.grpc.prompt_cache_key) = (true, name);
                ask.max_tokens(POOL_TOKENS_PER_CLIENT);
            }
            Feature::Invalid => ask.max_tokens(2 * CONTEXT),
        }
        ask
    }

    fn set(&mut self, fields: Value) {
        self.http = merged(self.http.take(), fields);
    }

    fn max_tokens(&mut self, count: u32) {
        self.grpc.max_tokens = Some(count);
        self.set(json!({"max_tokens": count}));
    }

    fn prompt(&mut self, text: String) {
        self.set(json!({"prompt": text}));
        self.grpc.input = Some(Input::Text(text));
    }

    fn chat(&mut self, content: String, chat: Chat) {
        self.set(json!({"messages": [{"role": "user", "content": content}]}));
        let message = ChatMessage { role: "user".into(), content, ..ChatMessage::default() };
        self.grpc.input = Some(Input::Chat(Chat { messages: vec![message], ..chat }));
    }
}

/// Of five bytes each, with the space.
fn words(rng: &mut ChaCha8Rng, count: usize) -> String {
    (0..5 * count).map(|at| if at % 5 == 4 { ' ' } else { rng.random_range('a'..='z') }).collect()
}
