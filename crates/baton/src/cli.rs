//! Flags, and the environment variables that stand in for them.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use baton_hub::HubSettings;
use baton_net::Secret;
use baton_telemetry::Service;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::bench::BenchArgs;
use crate::chat::ChatArgs;
use crate::check_shards::CheckShardsArgs;
use crate::client::UrlArgs;
use crate::cluster::{AdvertisedHost, ClusterArgs, EtcdAccessArgs};
use crate::engine_flags::EngineArgs;
use crate::group::{GroupArgs, RankArgs};
use crate::handoff::HandOffArgs;
use crate::images::ImageArgs;
use crate::listen::ListenArgs;
use crate::overrides::OverrideArgs;
use crate::quantities::{duration, tokens};
use crate::repository::RepositoryArgs;
use crate::sessions::SessionArgs;
use crate::telemetry::TraceArgs;
use crate::tips;
use crate::variables::{Variables, is_setting, variable_of};
use crate::vllm;

/// A language-model inference server.
#[derive(Debug, Parser)]
#[command(name = "baton", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// How much to log: error, warn, info, debug or trace, or a filter such as `info,baton_gateway=debug`
    #[arg(
        long,
        global = true,
        default_value = "info",
        value_name = "FILTER",
        value_parser = crate::telemetry::log_filter,
        help_heading = "Logs"
    )]
    pub log_level: String,

    /// How the log on standard error is written
    #[arg(
        long,
        global = true,
        default_value = "text",
        value_name = "FORMAT",
        help_heading = "Logs"
    )]
    pub log_format: crate::telemetry::Format,

    #[arg(skip)]
    pub ignored: vllm::Ignored,

    /// Flags for a language model, on a line that has none.
    #[arg(skip)]
    pub unused: Vec<String>,
}

#[derive(Debug, Subcommand)]
#[allow(clippy::large_enum_variant, reason = "a process has one")]
pub enum Command {
    /// Serve a model or a model repository over gRPC and HTTP, with gateway and worker in one process
    Serve(ServeArgs),
    /// Run a model or a model repository as a worker of a cluster
    Worker(WorkerArgs),
    /// Serve every model that has a worker in a cluster, over gRPC and OpenAI's HTTP API
    Gateway(GatewayArgs),
    /// Talk to a model in the terminal
    Chat(ChatArgs),
    /// Print a cluster's workers, as a gateway sees them
    Status(UrlArgs),
    /// Put load on gateways or any OpenAI server, and report latency and goodput
    Bench(BenchArgs),
    /// Check that a model gives the same bits at every --tensor-parallel-size on this host, and time each
    CheckShards(CheckShardsArgs),
    /// Print Baton's version, the GPUs that it sees, and where it finds NVIDIA's libraries
    CollectEnv,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// What traces call the process and where they go, if it is a server.
    pub fn service(&self) -> Option<Service<'_>> {
        match self {
            Self::Serve(args) => Some(args.traces.service("baton")),
            Self::Gateway(args) => Some(args.traces.service("baton-gateway")),
            Self::Worker(args) => Some(args.traces.service("baton-worker")),
            _ => None,
        }
    }
}

#[derive(Debug, Args)]
// A line of vLLM's may well ask for the port that gRPC usually has.
#[command(mut_arg("grpc_port", |arg| arg.default_value_if("port", "8001", "8002")))]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub listen: ListenArgs,
    #[command(flatten)]
    pub sessions: SessionArgs,
    #[command(flatten)]
    pub etcd: EtcdAccessArgs,
    #[command(flatten)]
    pub drain: DrainArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
    #[command(flatten)]
    pub group: GroupArgs,
    #[command(flatten)]
    pub traces: TraceArgs,
}

#[derive(Debug, Args)]
#[command(mut_arg("port", |arg| arg.default_value("8100")))]
#[command(mut_arg("grpc_port", |arg| arg.default_value("8101")))]
#[command(mut_arg("max_connection_age", |arg| arg.hide(true)))]
#[command(mut_arg("max_pause_wait", |arg| arg.hide(true)))]
#[command(mut_arg("keepalive_interval", |arg| arg.hide(true)))]
#[command(mut_arg("disable_fastapi_docs", |arg| arg.hide(true)))]
#[command(mut_arg("allowed_media_domains", |arg| arg.hide(true)))]
#[command(mut_arg("api_key", |arg| arg.hide(true)))]
#[command(mut_arg("admin_key", |arg| arg.hide(true)))]
#[command(mut_arg("api_keys_file", |arg| arg.hide(true)))]
pub struct WorkerArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[command(flatten)]
    pub listen: ListenArgs,

    /// The name or address that gateways dial, with a port if it is not --grpc-port [default: --host]
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Network")]
    pub advertise_host: Option<AdvertisedHost>,

    #[command(flatten)]
    pub drain: DrainArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
    #[command(flatten)]
    pub rank: RankArgs,
    #[command(flatten)]
    pub hand_off: HandOffArgs,
    #[command(flatten)]
    pub traces: TraceArgs,
}

#[derive(Debug, Args)]
pub struct GatewayArgs {
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[command(flatten)]
    pub listen: ListenArgs,

    /// Nothing dials a gateway by itself; this lets one set of flags start every process
    #[arg(long, hide = true)]
    advertise_host: Option<AdvertisedHost>,

    #[command(flatten)]
    pub sessions: SessionArgs,
    #[command(flatten)]
    pub drain: DrainArgs,
    #[command(flatten)]
    pub traces: TraceArgs,

    /// A model that this gateway knows though no worker has it now; its requests get 503, not 404
    #[arg(long, num_args = 1.., value_name = "NAME", help_heading = "Scaling from zero")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub expect_model: Vec<String>,

    /// How long a request for a known model with no worker waits for one, before it gets 503
    #[arg(long, default_value = "0", value_name = "SECONDS", value_parser = duration)]
    #[arg(help_heading = "Scaling from zero")]
    pub scale_from_zero_timeout: Duration,

    /// Send a prompt to a prefill worker if it has at least this many uncached tokens
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<u32>, help_heading = "Hand-off")]
    #[arg(default_value_t = baton_gateway::REMOTE_PREFILL_MIN_TOKENS_DEFAULT)]
    pub remote_prefill_min_tokens: u32,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Stopping")]
pub struct DrainArgs {
    /// How long running requests may go on after SIGTERM or Ctrl-C
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = duration)]
    #[arg(alias = "shutdown-timeout")]
    pub drain_timeout: Duration,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A folder in the Hugging Face format, or a model's name on the Hugging Face Hub
    #[arg(required_unless_present = "model_repository")]
    pub model: Option<String>,

    /// The branch, tag or commit to download [default: main]
    #[arg(long)]
    pub revision: Option<String>,

    /// What requests call the model; responses use the first name [default: MODEL]
    #[arg(long, num_args = 1.., value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub served_model_name: Vec<String>,

    /// The cache that models are downloaded to [default: $HF_HUB_CACHE]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,

    /// The token for private and gated models. Prefer the variable HF_TOKEN: anyone on the host can
    /// read a command line
    #[arg(long, value_name = "TOKEN", num_args = 0..=1, hide_env_values = true)]
    hf_token: Option<Secret>,

    /// A YAML file whose keys are flags, or `model`; the command line wins over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    pub overrides: OverrideArgs,

    #[command(flatten)]
    pub images: ImageArgs,
}

impl ModelArgs {
    /// `MODEL`, or nothing if only a repository is served.
    pub fn source(&self) -> &str {
        self.model.as_deref().unwrap_or_default()
    }

    /// What requests call the model, first the name that responses use.
    pub fn names(&self) -> &[String] {
        if self.served_model_name.is_empty() || self.model.is_none() {
            self.model.as_slice()
        } else {
            &self.served_model_name
        }
    }

    pub fn hub(&self) -> HubSettings {
        let token = self.hf_token.as_ref().map(|token| token.reveal().to_owned());
        HubSettings { cache: self.download_dir.clone(), token }
    }
}

impl Cli {
    /// Reads the process's arguments and variables. On a mistake it prints the usage and exits.
    pub fn from_environment() -> Self {
        Self::read(env::args_os(), &|name| env::var_os(name)).unwrap_or_else(|error| error.exit())
    }

    pub fn read(
        words: impl IntoIterator<Item = OsString>,
        variable: Variables,
    ) -> Result<Self, clap::Error> {
        let mut flags = Self::command();
        flags.build();
        let vllm::Line { words, overridden, ignored } =
            vllm::translate(&Vec::from_iter(words), &flags, variable)
                .map_err(|why| clap::Error::raw(ErrorKind::InvalidValue, why + "\n"))?;
        let is_overridden = |name: &str| overridden.iter().any(|it| it == name);
        let mut baton =
            command(&|name| is_overridden(name).then(OsString::new).or_else(|| variable(name)));
        let matches = baton.try_get_matches_from_mut(&words);
        let matches = matches.map_err(|error| tips::improve(error, &baton, &words))?;
        let mut cli = Self { ignored, ..Self::from_arg_matches(&matches)? };
        if let Command::Serve(ServeArgs { model, .. }) | Command::Worker(WorkerArgs { model, .. }) =
            &cli.command
            && let (None, Some((_, given))) = (&model.model, matches.subcommand())
        {
            cli.unused = language_model_flags(given);
        }
        Ok(cli)
    }
}

/// Those that are on the line.
fn language_model_flags(given: &ArgMatches) -> Vec<String> {
    let groups = [ModelArgs::augment_args, EngineArgs::augment_args, GroupArgs::augment_args];
    let all = groups.iter().fold(clap::Command::new(""), |command, add| add(command));
    let on_line = |id: &str| given.value_source(id) == Some(ValueSource::CommandLine);
    let is_given = |arg: &&Arg| given.ids().any(|id| id == arg.get_id() && on_line(id.as_str()));
    let flags = all.get_arguments().filter(is_given).filter_map(Arg::get_long);
    flags.map(|flag| format!("--{flag}")).collect()
}

pub fn print_completions(shell: clap_complete::Shell) -> io::Result<()> {
    // In one piece, since the generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "baton", &mut script);
    io::stdout().write_all(&script)
}

/// The command line, in which `--some-flag` falls back on `BATON_SOME_FLAG`.
pub fn command(variable: Variables) -> clap::Command {
    let with_variables = |command: clap::Command| command.mut_args(|arg| bind(arg, variable));
    with_variables(Cli::command()).mut_subcommands(with_variables)
}

fn bind(arg: Arg, variable: Variables) -> Arg {
    let name = variable_of(arg.get_id().as_str());
    if variable(&name).is_some_and(|value| !is_setting(&value.to_string_lossy())) {
        return arg;
    }
    match arg.get_action() {
        ArgAction::SetTrue => arg.env(name).value_parser(BoolishValueParser::new()),
        _ => arg.env(name),
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Parses `baton serve` with these flags, and with no variable.
    pub fn serve(flags: &str) -> Result<ServeArgs, clap::Error> {
        let words = ["baton", "serve", "model"].into_iter().chain(flags.split_whitespace());
        let Command::Serve(args) = Cli::try_parse_from(words)?.command else { unreachable!() };
        Ok(args)
    }

    /// The flags of `serve` that read no variable, when those for ports have this value.
    fn flags_without_variable(value: Option<&str>) -> Vec<String> {
        let command = command(&|name| value.filter(|_| name.ends_with("PORT")).map(Into::into));
        let flags = command.find_subcommand("serve").unwrap().get_arguments();
        flags.filter(|arg| arg.get_env().is_none()).map(|arg| arg.get_id().to_string()).collect()
    }

    #[test]
    fn every_flag_has_a_variable_unless_it_is_empty_or_injected_by_kubernetes() {
        command(&|_| None).debug_assert();
        for value in [None, Some("9000")] {
            assert_eq!(flags_without_variable(value), [""; 0]);
        }
        for value in ["", "tcp://10.0.0.1:8000", "udp://[fd00::1]:53"] {
            assert_eq!(flags_without_variable(Some(value)), ["port", "grpc_port"]);
        }
    }

    #[test]
    fn a_worker_and_a_gateway_fit_on_one_host_with_their_default_ports() {
        let ports = |line: &str| match Cli::parse_from(line.split(' ')).command {
            Command::Worker(WorkerArgs { listen, .. })
            | Command::Gateway(GatewayArgs { listen, .. }) => (listen.port, listen.grpc_port),
            _ => unreachable!(),
        };
        assert_eq!(ports("baton worker model --etcd-endpoints etcd:2379"), (8100, 8101));
        assert_eq!(ports("baton gateway --etcd-endpoints etcd:2379"), (8000, 8001));
    }

    #[test]
    fn a_language_models_flags_are_named_if_there_is_only_a_repository() {
        let unused = |line: &str| {
            let line =
                format!("baton {line} --model-repository r --device cpu --port 1 --revision a");
            Cli::read(line.split(' ').map(Into::into), &|_| None).unwrap().unused
        };
        assert_eq!(unused("serve"), ["--revision", "--device"]);
        assert_eq!(unused("worker --etcd-endpoints etcd:2379"), ["--revision", "--device"]);
        assert_eq!(unused("serve model"), [""; 0]);
    }

    #[test]
    fn grpc_gives_way_if_http_asks_for_its_usual_port() {
        let grpc_port = |flags| serve(flags).unwrap().listen.grpc_port;
        assert_eq!(["--port 9000", "--port 8001"].map(grpc_port), [8001, 8002]);
    }

    #[test]
    fn a_bad_collector_is_refused_without_its_password() {
        let message = serve("--otlp-traces-endpoint ftp://me:secret@host").unwrap_err().to_string();
        assert!(
            message.contains("--otlp-traces-endpoint") && !message.contains("secret"),
            "{message}"
        );
    }

    #[test]
    fn a_bad_value_is_refused_with_its_flag() {
        for (flag, value) in [
            ("--max-model-len", "0"),
            ("--max-model-len", "5000M"),
            ("--max-model-len", "-2"),
            ("--max-model-len", "25.6K"),
            ("--root-path", "/a?b"),
            ("--structured-outputs-config", r#"{"disable_any_whitespace":1}"#),
            ("--max-num-seqs", "0"),
            ("--kv-cache-tokens", "many"),
            ("--gpu-memory-utilization", "1.5"),
            ("--gpu-memory-utilization", "NaN"),
            ("--kv-cache-dtype", "fp8_e5m2"),
            ("--quantization", "gguf"),
            ("--device", "cuda:x"),
            ("--drain-timeout", "soon"),
            ("--served-model-name", ""),
            ("--dtype", "int8"),
            ("--hf-overrides", "[]"),
            ("--override-generation-config", r#"{"max_new_tokens":9}"#),
            ("--chat-template", "missing.jinja"),
            ("--tool-call-parser", "pythonic"),
            ("--reasoning-parser", "none"),
        ] {
            let message = serve(&format!("{flag}={value}")).unwrap_err().to_string();
            assert!(message.contains(flag) && message.contains(value), "{message}");
        }
    }
}
