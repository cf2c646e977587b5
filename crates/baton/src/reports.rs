//! The flags that choose what answers report to a trainer. Both are part of the fingerprint, so an
//! answer never moves to a worker that would mean something else by its numbers.

use anyhow::{Context, Result};
use baton_model::Decoder;
use baton_proto::v1::LinkRouting;
use clap::{Args, ValueEnum};

#[derive(Clone, Debug, Args)]
pub struct ReportArgs {
    /// What is reported as a token's log-probability
    #[arg(long, default_value = "raw_logprobs", value_name = "MODE")]
    logprobs_mode: LogprobsMode,

    /// Report the experts that each token was routed to
    #[arg(long)]
    pub enable_return_routed_experts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum LogprobsMode {
    /// Under the model's own distribution
    RawLogprobs,
    /// After biases, penalties, masks, temperature, top-k, top-p and min-p
    ProcessedLogprobs,
    /// The model's own logits
    RawLogits,
    /// The logits after all of those
    ProcessedLogits,
}

impl ReportArgs {
    pub fn logprobs_mode(&self) -> baton_core::LogprobsMode {
        match self.logprobs_mode {
            LogprobsMode::RawLogprobs => baton_core::LogprobsMode::RawLogprobs,
            LogprobsMode::ProcessedLogprobs => baton_core::LogprobsMode::ProcessedLogprobs,
            LogprobsMode::RawLogits => baton_core::LogprobsMode::RawLogits,
            LogprobsMode::ProcessedLogits => baton_core::LogprobsMode::ProcessedLogits,
        }
    }

    /// The flags that are not at their defaults, with their values.
    pub fn changed(&self) -> impl Iterator<Item = (&'static str, String)> {
        let mode = Some(self.logprobs_mode).filter(|&mode| mode != LogprobsMode::RawLogprobs);
        let mode = mode.and_then(|mode| mode.to_possible_value());
        let mode = mode.map(|mode| ("--logprobs-mode", mode.get_name().to_owned()));
        let routing = self.enable_return_routed_experts;
        mode.into_iter().chain(routing.then(|| ("--enable-return-routed-experts", String::new())))
    }

    /// What gateways are told of the routed experts. `decoder` is unset for a model that generates nothing.
    pub fn routing(&self, decoder: Option<&Decoder>) -> Result<Option<LinkRouting>> {
        let shape = || {
            decoder.and_then(Decoder::routing_shape).map(Into::into).context(
                "--enable-return-routed-experts needs a mixture-of-experts model that generates text, \
                 and this is none; leave the flag out",
            )
        };
        self.enable_return_routed_experts.then(shape).transpose()
    }
}
