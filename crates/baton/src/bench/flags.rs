//! The flags of `baton bench`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use baton_bench::{Format, Goal, Length, Load, Named, Prompts, Schedule, Workload};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum, value_parser};
use serde_json::{Map, Value};

use crate::client::AccessArgs;
use crate::quantities::{duration, tokens};

const TIME_MAX: Duration = Duration::from_secs(24 * 3600);
const CLIENTS_MAX: i64 = 20_000;
const RATE_MAX: f64 = 100_000.0;
const DURATION_DEFAULT: Duration = Duration::from_secs(30);
const DURATION_DEFAULT_WITH_COUNT: Duration = Duration::from_secs(3600);
/// The flags that a named workload has its own values for.
const SET_BY_NAME: [&str; 15] = [
    "concurrency",
    "rate",
    "duration",
    "requests",
    "warmup",
    "start_at",
    "prompts",
    "prompt_tokens",
    "output_tokens",
    "prefix_tokens",
    "prefixes",
    "turns",
    "turn_tokens",
    "think_time",
    "temperature",
];

#[derive(Debug, Args)]
pub struct BenchArgs {
    /// The gateways or servers, which take requests in turn [default: 127.0.0.1:8001, or
    /// 127.0.0.1:8000 with --api openai]
    #[arg(long, value_delimiter = ',')]
    pub url: Vec<String>,

    /// How to call them
    #[arg(long, default_value = "grpc")]
    pub api: Api,

    /// The model to ask for [default: the only one]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,

    /// Wait this long for the server to start, and print how long it took
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    pub wait: Option<Duration>,

    /// Also report drafts and hand-offs, from the metrics on this HTTP port of Baton or vLLM
    #[arg(long, value_name = "URL")]
    pub metrics: Option<String>,

    #[command(flatten)]
    pub access: AccessArgs,
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub workload: WorkloadArgs,
    #[command(flatten)]
    pub goal: GoalArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Api {
    /// Baton's own
    Grpc,
    /// OpenAI's, over HTTP
    Openai,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Load")]
pub struct LoadArgs {
    /// The number of clients, each with one request at a time; a list measures several levels
    #[arg(long, default_value = "8", value_delimiter = ',', value_name = "CLIENTS")]
    #[arg(value_parser = value_parser!(u32).range(1..=CLIENTS_MAX))]
    concurrency: Vec<u32>,

    /// Instead, send this many requests a second at random moments; a list measures several levels
    #[arg(long, value_delimiter = ',', value_parser = rate, conflicts_with = "concurrency")]
    rate: Vec<f64>,

    /// The measured time of each level [default: 30s, or at most 1h with --requests]
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    duration: Option<Duration>,

    /// End each level after this many measured requests
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    requests: Option<u64>,

    /// How long to send load before measuring
    #[arg(long, default_value = "2s", value_name = "TIME", value_parser = time)]
    warmup: Duration,

    /// How long requests may go on after the measured time; those that are left fail
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = time)]
    grace: Duration,

    /// Start at this Unix time, and each level at a fixed time after it, to keep machines in step
    #[arg(long, value_name = "SECONDS")]
    pub start_at: Option<u32>,

    /// The same seed gives the same prompts and arrivals [default: a random one]
    #[arg(long)]
    pub seed: Option<u64>,
}

impl LoadArgs {
    pub fn levels(&self) -> Vec<Load> {
        match self.rate.is_empty() {
            true => self.concurrency.iter().copied().map(Load::Clients).collect(),
            false => self.rate.iter().copied().map(Load::Rate).collect(),
        }
    }

    pub fn schedule(&self) -> Schedule {
        let Self { warmup, grace, requests, .. } = *self;
        let default = requests.map_or(DURATION_DEFAULT, |_| DURATION_DEFAULT_WITH_COUNT);
        Schedule { warmup, duration: self.duration.unwrap_or(default), grace, requests }
    }

    /// For a named workload: `rounds` requests for each client, all of them measured.
    pub fn rounds(&self, clients: u32, rounds: u32) -> Schedule {
        Schedule {
            warmup: Duration::ZERO,
            duration: DURATION_DEFAULT_WITH_COUNT,
            grace: self.grace,
            requests: Some((clients * rounds).into()),
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Workload")]
pub struct WorkloadArgs {
    /// Run these standard workloads, which set their own lengths and load
    #[arg(long, value_delimiter = ',', value_name = "NAME", value_parser = named())]
    #[arg(conflicts_with_all = SET_BY_NAME)]
    pub workload: Vec<Named>,

    /// Send the prompts of a JSON list, each a chat message or a list of token ids; answers may end early
    #[arg(long, value_name = "FILE", value_parser = prompts)]
    #[arg(conflicts_with_all = ["prompt_tokens", "prefix_tokens", "turns", "prompt_format"])]
    prompts: Option<Prompts>,

    /// The length of a first prompt, after its prefix; a number, or a range such as 100-400
    #[arg(long, default_value_t = Workload::default().prompt_tokens, value_name = "TOKENS")]
    #[arg(value_parser = length)]
    prompt_tokens: Length,

    /// The length of an answer; a number or a range
    #[arg(long, default_value_t = Workload::default().output_tokens, value_name = "TOKENS")]
    #[arg(value_parser = length)]
    output_tokens: Length,

    /// The length of a prefix that conversations share [default: none]
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<u32>)]
    prefix_tokens: Option<u32>,

    /// How many different prefixes there are
    #[arg(long, default_value_t = 1, value_name = "COUNT")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    prefixes: u32,

    /// The requests in a conversation; each carries the history so far
    #[arg(long, default_value_t = 1, value_name = "COUNT")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    turns: u32,

    /// What each later turn adds; a number or a range
    #[arg(long, default_value_t = Workload::default().turn_tokens, value_name = "TOKENS")]
    #[arg(value_parser = length)]
    turn_tokens: Length,

    /// The pause between an answer and the next turn
    #[arg(long, default_value = "0s", value_name = "TIME", value_parser = time)]
    think_time: Duration,

    /// Keep each history in a session of the gateway, and send only what is new
    #[arg(long)]
    pub sessions: bool,

    /// How prompts are sent
    #[arg(long, default_value = "tokens", value_name = "FORMAT")]
    prompt_format: PromptFormat,

    /// Token ids are drawn below this [default: 30000, or less if the server says so]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    vocab_size: Option<u32>,

    /// The sampling temperature
    #[arg(long, default_value_t = 0.0, value_parser = temperature)]
    temperature: f32,

    /// With --api openai, a JSON object of more fields for each request
    #[arg(long, value_name = "JSON", value_parser = object)]
    pub extra_body: Option<Map<String, Value>>,

    /// Let answers end early, and leave out the `ignore_eos` field, which some servers refuse
    #[arg(long)]
    no_ignore_eos: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum PromptFormat {
    /// Token ids
    Tokens,
    /// A common word for each token
    Text,
    /// The same words, as chat messages
    Chat,
}

impl WorkloadArgs {
    /// What the flags describe, unless they name a workload.
    pub fn custom(&self) -> Workload {
        Workload {
            prefix_tokens: self.prefix_tokens.unwrap_or(0),
            prefixes: self.prefixes,
            prompt_tokens: self.prompt_tokens,
            output_tokens: self.output_tokens,
            turns: self.turns,
            turn_tokens: self.turn_tokens,
            think_millis: self.think_time.as_millis() as u64,
            temperature: self.temperature,
            prompts: self.prompts.clone(),
            ..Workload::default()
        }
    }

    /// Adds the settings that depend on the server, and so hold for named workloads too.
    pub fn fit(&self, workload: Workload, served_vocab_size: Option<u32>) -> Workload {
        let usual = Workload::default().vocab_size;
        let fitting = served_vocab_size.map_or(usual, |served| served.clamp(1, usual));
        Workload {
            format: match self.prompt_format {
                PromptFormat::Tokens => Format::Tokens,
                PromptFormat::Text => Format::Text,
                PromptFormat::Chat => Format::Chat,
            },
            vocab_size: self.vocab_size.unwrap_or(fitting),
            sessions: self.sessions,
            ignore_eos: !self.no_ignore_eos && self.prompts.is_none(),
            extra_body: self.extra_body.clone().unwrap_or_default(),
            ..workload
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Goal")]
pub struct GoalArgs {
    /// Goodput counts only requests whose first token came within this
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    goal_ttft: Option<Duration>,

    /// Goodput counts only requests whose mean time per later token was within this
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    goal_tpot: Option<Duration>,

    /// Goodput counts only requests that ended within this
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    goal_latency: Option<Duration>,
}

impl GoalArgs {
    pub fn goal(&self) -> Goal {
        let [ttft_millis, tpot_millis, latency_millis] =
            [self.goal_ttft, self.goal_tpot, self.goal_latency]
                .map(|limit| limit.map(|time| time.as_millis() as u64));
        Goal { ttft_millis, tpot_millis, latency_millis }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Reports")]
pub struct OutputArgs {
    /// Write the results to this file, for --merge and other programs
    #[arg(long, value_name = "PATH")]
    pub json: Option<PathBuf>,

    /// Write a page with plots to this file
    #[arg(long, value_name = "PATH")]
    pub html: Option<PathBuf>,

    /// What reports call this run [default: the model's name]
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,

    /// Send nothing, but join these JSON files: runs with one label add up, others are compared
    #[arg(long, num_args = 1.., value_name = "PATH")]
    pub merge: Vec<PathBuf>,
}

fn named() -> impl TypedValueParser<Value = Named> {
    let find = |name: String| Named::all().into_iter().find(|named| named.name == name);
    PossibleValuesParser::new(Named::all().iter().map(|named| named.name))
        .map(move |name| find(name).expect("it is a possible value"))
}

fn prompts(path: &str) -> Result<Prompts, String> {
    Prompts::read(Path::new(path)).map_err(|error| format!("{error:#}"))
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}

fn length(text: &str) -> Result<Length, String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let length = Length::between(tokens(least)?, tokens(most)?);
    length.ok_or_else(|| format!("expected at most {}, and the lower end first", Length::MAX))
}

fn time(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|&time| time <= TIME_MAX).ok_or("expected at most 24h")
}

fn positive_time(text: &str) -> Result<Duration, &'static str> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or("expected a time above 0")
}

fn rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|&rate| rate > 0.0 && rate <= RATE_MAX);
    rate.ok_or_else(|| format!("expected a number above 0 and at most {RATE_MAX}"))
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    let temperature = text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value));
    temperature.ok_or("expected a number from 0 up")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::Cli;

    #[test]
    fn a_bad_value_is_refused_with_its_flag() {
        for flags in [
            "--rate=0",
            "--rate=1,NaN",
            "--rate=1 --concurrency=2",
            "--concurrency=0",
            "--duration=0",
            "--grace=9999999d",
            "--prompt-tokens=0",
            "--output-tokens=9-3",
            "--turns=0",
            "--temperature=inf",
            "--workload=none",
            "--workload=chat --concurrency=2",
            "--prompts=Cargo.toml",
            "--extra-body=[]",
        ] {
            let error = Cli::try_parse_from(["baton", "bench"].into_iter().chain(flags.split(' ')));
            let message = error.unwrap_err().to_string();
            assert!(message.contains(flags.split('=').next().unwrap()), "{message}");
        }
    }
}
