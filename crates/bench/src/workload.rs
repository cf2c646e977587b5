//! What is sent: conversations of random tokens, or the prompts of a file.

use std::f64::consts::TAU;
use std::fmt;
use std::sync::LazyLock;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ImageSize;
use crate::prompts::{Prompt, Prompts};

/// Each is one token in common vocabularies.
static WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    "time year people way day man thing woman life child world school state family student group \
     country problem hand part place case week company system program question work number night \
     point home water room mother area money story fact month lot right study book eye job word \
     business issue side kind head house service friend father power hour game line end member law"
        .split(' ')
        .collect()
});

/// How prompts are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Tokens,
    /// A word for each token.
    Text,
    /// The same words, as messages.
    Chat,
}

/// A number of tokens, drawn from a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Length {
    least: u32,
    most: u32,
    /// With this the draw is log-normal, and otherwise even.
    median: Option<u32>,
}

impl Length {
    pub const MAX: u32 = 1 << 22;
    /// Of the logarithm, in a log-normal draw.
    const DEVIATION: f64 = 0.8;

    pub const fn exactly(tokens: u32) -> Self {
        Self { least: tokens, most: tokens, median: None }
    }

    /// Mostly short, with a long tail that is cut at eight times the median.
    /// `None` unless that is from 1 to [`Length::MAX`].
    pub fn log_normal(median: u32) -> Option<Self> {
        Some(Self { median: Some(median), ..Self::between(1, median.checked_mul(8)?)? })
    }

    pub(crate) fn at_most(self, tokens: u32) -> Self {
        Self { least: self.least.min(tokens), most: self.most.min(tokens), ..self }
    }

    /// `None` unless both are from 1 to [`Length::MAX`], and in order.
    pub fn between(least: u32, most: u32) -> Option<Self> {
        (1 <= least && least <= most && most <= Self::MAX).then_some(Self {
            least,
            most,
            median: None,
        })
    }

    fn draw(self, rng: &mut ChaCha8Rng) -> u32 {
        let Some(median) = self.median else { return rng.random_range(self.least..=self.most) };
        // The Box-Muller transform.
        let [radius, angle]: [f64; 2] = rng.random();
        let normal = (-2.0 * (1.0 - radius).ln()).sqrt() * (TAU * angle).cos();
        let tokens = f64::from(median) * (Self::DEVIATION * normal).exp();
        (tokens.round() as u32).clamp(self.least, self.most)
    }
}

impl fmt::Display for Length {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.median {
            Some(median) => write!(formatter, "a median of {median}"),
            None if self.least == self.most => write!(formatter, "{}", self.least),
            None => write!(formatter, "{}-{}", self.least, self.most),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub format: Format,
    /// Every token id is below this.
    pub vocab_size: u32,
    /// Each conversation starts with one of `prefixes` shared prefixes of this length.
    pub prefix_tokens: u32,
    pub prefixes: u32,
    /// What the first turn adds to the prefix.
    pub prompt_tokens: Length,
    pub output_tokens: Length,
    pub turns: u32,
    /// What each later turn adds to the history.
    pub turn_tokens: Length,
    /// From the end of an answer to the next turn.
    pub think_millis: u64,
    /// Whether the server keeps the history.
    pub sessions: bool,
    pub ignore_eos: bool,
    pub temperature: f32,
    pub top_p: Option<f32>,
    /// Answers to each request.
    pub n: Option<u32>,
    /// Alternatives to report with each token's log-probability.
    pub logprobs: Option<u32>,
    pub json_schema: Option<Value>,
    /// More fields for each request of OpenAI's API.
    #[serde(default)]
    pub extra_body: Map<String, Value>,
    /// Conversations ask for these models in turn, in place of the target's own.
    #[serde(default)]
    pub lora_modules: Vec<String>,
    /// Sent in turn, in place of random prompts.
    pub prompts: Option<Prompts>,
    /// The first message of each conversation starts with an image of its own.
    pub image: Option<ImageSize>,
    /// Each request asks for the embeddings of this many prompts, and for no answer.
    pub embed: Option<u32>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            format: Format::Tokens,
            vocab_size: 30_000,
            prefix_tokens: 0,
            prefixes: 1,
            prompt_tokens: Length::exactly(256),
            output_tokens: Length::exactly(64),
            turns: 1,
            turn_tokens: Length::exactly(64),
            think_millis: 0,
            sessions: false,
            ignore_eos: true,
            temperature: 0.0,
            top_p: None,
            n: None,
            logprobs: None,
            json_schema: None,
            extra_body: Map::new(),
            lora_modules: Vec::new(),
            prompts: None,
            image: None,
            embed: None,
        }
    }
}

impl Workload {
    pub(crate) fn answers(&self) -> u32 {
        self.n.unwrap_or(1)
    }

    /// The most tokens that a conversation reaches with its last answer.
    pub fn context(&self) -> u64 {
        let [prompt, turn, output] = [self.prompt_tokens, self.turn_tokens, self.output_tokens]
            .map(|length| u64::from(length.most));
        let output = if self.embed.is_some() { 0 } else { output };
        let later_turns = u64::from(self.turns.saturating_sub(1));
        u64::from(self.prefix_tokens) + prompt + output + later_turns * (turn + output)
    }
}

/// One request.
#[derive(Clone, Copy, Debug)]
pub struct Turn<'a> {
    pub workload: &'a Workload,
    /// Unset, the target's own.
    pub model: Option<&'a str>,
    /// What the user and the assistant have said in turn; the user has the first and the last.
    /// For embeddings, each is a prompt.
    pub messages: &'a [Vec<u32>],
    /// A JPEG file, which goes before the text of the first message.
    pub image: Option<&'a [u8]>,
    /// Takes the place of `messages`.
    pub(crate) given: Option<&'a Prompt>,
    pub max_tokens: u32,
}

/// A prompt in the form in which it is sent.
pub enum Input {
    Tokens(Vec<u32>),
    Text(String),
    /// Roles and contents.
    Chat(Vec<(&'static str, String)>),
}

/// Prompts to embed, in the form in which they are sent.
pub enum Batch {
    Tokens(Vec<Vec<u32>>),
    Texts(Vec<String>),
}

impl Turn<'_> {
    /// `None` if the request is for an answer.
    pub fn batch(&self) -> Option<Batch> {
        self.workload.embed.map(|_| match self.workload.format {
            Format::Tokens => Batch::Tokens(self.messages.to_vec()),
            _ => Batch::Texts(self.messages.iter().map(|message| words(message)).collect()),
        })
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.messages.concat()
    }

    pub fn input(&self) -> Input {
        let texts = self.messages.iter().map(|message| words(message));
        let roles = ["user", "assistant"].into_iter().cycle();
        match (self.given, self.workload.format) {
            (Some(Prompt::Message(text)), _) => Input::Chat(vec![("user", text.clone())]),
            (Some(Prompt::Tokens(ids)), _) => Input::Tokens(ids.clone()),
            (None, Format::Tokens) => Input::Tokens(self.tokens()),
            (None, Format::Text) => Input::Text(texts.collect()),
            (None, Format::Chat) => Input::Chat(roles.zip(texts).collect()),
        }
    }
}

fn words(tokens: &[u32]) -> String {
    tokens.iter().flat_map(|&token| [" ", WORDS[token as usize % WORDS.len()]]).collect()
}

/// In its history, random tokens stand in for each answer. Not every server gives token ids back,
/// and this way all get the same prompts.
pub(crate) struct Conversation<'a> {
    workload: &'a Workload,
    model: Option<&'a str>,
    given: Option<&'a Prompt>,
    rng: ChaCha8Rng,
    messages: Vec<Vec<u32>>,
    image: Option<Vec<u8>>,
    last_answer_tokens: u32,
}

impl<'a> Conversation<'a> {
    /// Conversations are numbered from 1.
    pub fn new(workload: &'a Workload, number: u64, mut rng: ChaCha8Rng) -> Self {
        let given = workload.prompts.as_ref().and_then(|prompts| prompts.get(number - 1));
        let image = workload.image.map(|size| size.draw(&mut rng));
        let names = &workload.lora_modules;
        let model = names.get((number - 1) as usize % names.len().max(1)).map(String::as_str);
        Self { workload, model, given, rng, messages: Vec::new(), image, last_answer_tokens: 0 }
    }

    pub fn next_turn(&mut self) -> Turn<'_> {
        let Self { workload, model, given, rng, messages, image, last_answer_tokens } = self;
        let draw = |count, rng: &mut ChaCha8Rng| -> Vec<u32> {
            (0..count).map(|_| rng.random_range(0..workload.vocab_size)).collect()
        };
        if messages.is_empty() {
            // Apart from the seed, so that load machines share the prefixes too.
            let prefix = rng.random_range(0..workload.prefixes);
            let prefix =
                draw(workload.prefix_tokens, &mut ChaCha8Rng::seed_from_u64(prefix.into()));
            for _ in 0..workload.embed.unwrap_or(1) {
                messages.push([&prefix[..], &draw(workload.prompt_tokens.draw(rng), rng)].concat());
            }
        } else {
            match workload.sessions {
                true => (*messages, *image) = (Vec::new(), None),
                false => messages.push(draw(*last_answer_tokens, rng)),
            }
            messages.push(draw(workload.turn_tokens.draw(rng), rng));
        }
        *last_answer_tokens = workload.output_tokens.draw(rng);
        let image = image.as_deref();
        Turn {
            workload,
            model: *model,
            messages,
            image,
            given: *given,
            max_tokens: *last_answer_tokens,
        }
    }
}
