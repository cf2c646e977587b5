//! The flags of `baton bench`.

use std::path::PathBuf;
use std::time::Duration;

use baton_bench::{
    CONVERSATIONS_MAX, Count, Format, Goal, ImageSize, Length, Loads, Named, Prompts, Schedule,
    Workload,
};
use clap::{Args, ValueEnum, value_parser};
use serde_json::{Map, Value};

use super::values::{length, named, object, positive_time, prompts, rate, temperature, time};
use crate::client::AccessArgs;
use crate::quantities::{share, tokens};

const CLIENTS_DEFAULT: u32 = 8;
/// So that the vectors of one request fit in the 4 MiB that a reply may have.
const EMBED_MAX: i64 = 128;
const DURATION_DEFAULT: Duration = Duration::from_secs(30);
const DURATION_DEFAULT_WITH_COUNT: Duration = Duration::from_secs(3600);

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
    /// [default: 8]
    #[arg(long, value_delimiter = ',', value_name = "CLIENTS")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(CONVERSATIONS_MAX)))]
    concurrency: Vec<u32>,

    /// Instead, send this many requests a second at random moments; a list measures several levels
    #[arg(long, value_delimiter = ',', value_parser = rate, conflicts_with = "concurrency")]
    rate: Vec<f64>,

    /// Instead, have as many clients as it takes for their conversations to add up to this
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<u32>)]
    #[arg(conflicts_with_all = ["concurrency", "rate", "prompts"])]
    working_set_tokens: Option<u32>,

    /// The measured time of each level [default: 30s, or at most 1h with a count]
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    duration: Option<Duration>,

    /// End each level after this many measured requests
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    requests: Option<u64>,

    /// Measure this many whole conversations at each level, with no warm-up time
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    #[arg(conflicts_with_all = ["requests", "warmup"])]
    pub conversations: Option<u64>,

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
    /// What the flags ask for, or else what a `named` workload has.
    pub fn loads(&self, named: Option<&Named>) -> Loads {
        if let Some(tokens) = self.working_set_tokens {
            Loads::WorkingSet(tokens.into())
        } else if !self.rate.is_empty() {
            Loads::Rates(self.rate.clone())
        } else if !self.concurrency.is_empty() {
            Loads::Clients(self.concurrency.clone())
        } else {
            named.map_or(Loads::Clients(vec![CLIENTS_DEFAULT]), |named| named.loads.clone())
        }
    }

    /// With a number of `conversations`, all of them are measured.
    pub fn schedule(&self, conversations: Option<u64>) -> Schedule {
        let count = conversations.map(Count::Conversations).or(self.requests.map(Count::Requests));
        let default = count.map_or(DURATION_DEFAULT, |_| DURATION_DEFAULT_WITH_COUNT);
        Schedule {
            warmup: conversations.map_or(self.warmup, |_| Duration::ZERO),
            duration: self.duration.unwrap_or(default),
            grace: self.grace,
            count,
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Workload")]
pub struct WorkloadArgs {
    /// Run these standard workloads, whose lengths and load other flags can change
    #[arg(long, value_delimiter = ',', value_name = "NAME", value_parser = named())]
    #[arg(conflicts_with_all = ["duration", "requests", "warmup", "start_at", "prompts"])]
    pub workload: Vec<Named>,

    /// Send the prompts of a JSON list, each a chat message or a list of token ids; answers may end early
    #[arg(long, value_name = "FILE", value_parser = prompts)]
    #[arg(conflicts_with_all = ["prompt_tokens", "prefix_tokens", "turns", "prompt_format"])]
    #[arg(conflicts_with_all = ["image", "embed"])]
    prompts: Option<Prompts>,

    /// The length of a first prompt, after its prefix: a number, a range such as 100-400, or a
    /// median such as lognormal:600 [default: 256]
    #[arg(long, value_name = "TOKENS", value_parser = length)]
    prompt_tokens: Option<Length>,

    /// The length of an answer, in the same forms [default: 64]
    #[arg(long, value_name = "TOKENS", value_parser = length)]
    output_tokens: Option<Length>,

    /// The length of a prefix that conversations share [default: none]
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<u32>)]
    prefix_tokens: Option<u32>,

    /// How many different prefixes there are [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    prefixes: Option<u32>,

    /// The requests in a conversation; each carries the history so far [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    turns: Option<u32>,

    /// What each later turn adds, in the same forms as a prompt's length [default: 64]
    #[arg(long, value_name = "TOKENS", value_parser = length)]
    turn_tokens: Option<Length>,

    /// The pause between an answer and the next turn [default: 0s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    think_time: Option<Duration>,

    /// Keep each history in a session of the gateway, and send only what is new
    #[arg(long)]
    pub sessions: bool,

    /// How prompts are sent
    #[arg(long, default_value = "tokens", value_name = "FORMAT")]
    prompt_format: PromptFormat,

    /// Token ids are drawn below this [default: 30000, or less if the server says so]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    vocab_size: Option<u32>,

    /// The sampling temperature [default: 0]
    #[arg(long, value_parser = temperature)]
    temperature: Option<f32>,

    /// Sample from the likeliest tokens that add up to this probability
    #[arg(long, value_name = "SHARE", value_parser = share)]
    top_p: Option<f64>,

    /// The answers to each request [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    n: Option<u32>,

    /// Ask for each token's log-probability, and for those of this many likeliest tokens
    #[arg(long, value_name = "COUNT")]
    logprobs: Option<u32>,

    /// Start each conversation with a random image of this size, such as 640x480, in a chat
    #[arg(long, value_name = "SIZE", conflicts_with = "prompt_format")]
    image: Option<ImageSize>,

    /// Ask for the embeddings of this many prompts in each request, and for no answer
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=EMBED_MAX))]
    embed: Option<u32>,

    /// Adapters, or any other served names, that conversations ask for in turn in place of --model
    #[arg(long, num_args = 1.., value_name = "NAME")]
    pub lora_modules: Vec<String>,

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
    /// Replaces the lengths and the sampling of `base` where a flag is given.
    pub fn resize(&self, base: Workload) -> Workload {
        Workload {
            prefix_tokens: self.prefix_tokens.unwrap_or(base.prefix_tokens),
            prefixes: self.prefixes.unwrap_or(base.prefixes),
            prompt_tokens: self.prompt_tokens.unwrap_or(base.prompt_tokens),
            output_tokens: self.output_tokens.unwrap_or(base.output_tokens),
            turns: self.turns.unwrap_or(base.turns),
            turn_tokens: self.turn_tokens.unwrap_or(base.turn_tokens),
            think_millis: self.think_time.map_or(base.think_millis, |time| time.as_millis() as u64),
            temperature: self.temperature.unwrap_or(base.temperature),
            top_p: self.top_p.map(|share| share as f32).or(base.top_p),
            n: self.n.or(base.n),
            logprobs: self.logprobs.or(base.logprobs),
            prompts: self.prompts.clone(),
            image: self.image.or(base.image),
            embed: self.embed.or(base.embed),
            ..base
        }
    }

    /// Adds the settings that depend on the server, and so hold for named workloads too.
    pub fn fit(&self, workload: Workload, served_vocab_size: Option<u32>) -> Workload {
        let usual = Workload::default().vocab_size;
        let fitting = served_vocab_size.map_or(usual, |served| served.clamp(1, usual));
        Workload {
            format: match self.prompt_format {
                _ if workload.image.is_some() => Format::Chat,
                PromptFormat::Tokens => Format::Tokens,
                PromptFormat::Text => Format::Text,
                PromptFormat::Chat => Format::Chat,
            },
            vocab_size: self.vocab_size.unwrap_or(fitting),
            sessions: self.sessions,
            ignore_eos: !self.no_ignore_eos && self.prompts.is_none(),
            lora_modules: self.lora_modules.clone(),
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
    /// Replaces the limits of `base` where a flag is given.
    pub fn goal(&self, base: Goal) -> Goal {
        let millis = |limit: Option<Duration>| limit.map(|time| time.as_millis() as u64);
        Goal {
            ttft_millis: millis(self.goal_ttft).or(base.ttft_millis),
            tpot_millis: millis(self.goal_tpot).or(base.tpot_millis),
            latency_millis: millis(self.goal_latency).or(base.latency_millis),
        }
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
            "--workload=chat --duration=2s",
            "--prompt-tokens=lognormal:0",
            "--prompt-tokens=lognormal:1M",
            "--working-set-tokens=0",
            "--working-set-tokens=1K --rate=1",
            "--conversations=2 --requests=2",
            "--n=0",
            "--top-p=1.5",
            "--prompts=Cargo.toml",
            "--extra-body=[]",
            "--image=640",
            "--image=0x480",
            "--image=8x8 --prompt-format=text",
            "--embed=129",
        ] {
            let error = Cli::try_parse_from(["baton", "bench"].into_iter().chain(flags.split(' ')));
            let message = error.unwrap_err().to_string();
            assert!(message.contains(flags.split('=').next().unwrap()), "{message}");
        }
    }
}
