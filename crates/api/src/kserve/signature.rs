//! The tensors of a model, and the names by which a request may call them.
//! Their order gives their ordinals, so a new one goes at the end.

use baton_proto::inference::model_sequence_batching::control::Kind as Control;
use tonic::Status;

use super::invalid;
use super::tensor::Datatype;

/// The inputs that the server fills for a request of a sequence.
pub const CONTROLS: [(&str, Control); 4] = [
    ("sequence_start", Control::ControlSequenceStart),
    ("sequence_end", Control::ControlSequenceEnd),
    ("sequence_ready", Control::ControlSequenceReady),
    ("sequence_id", Control::ControlSequenceCorrid),
];
/// The input that [`Output::History`] becomes in the next request.
pub const STATE_INPUT: &str = "history_input";

pub trait Tensor: Copy + 'static {
    const ALL: &[Self];
    /// What ordinal names begin with.
    const SIDE: &str;
    /// What the tensors are elements of, by position and by key.
    const PATHS: (&str, &str);

    fn name(self) -> &'static str;

    fn datatype(self) -> Datatype;

    fn resolve(name: &str) -> Result<Self, Status> {
        find(name).ok_or_else(|| {
            let (side, names) = (Self::SIDE.to_lowercase(), Self::ALL.iter().map(|it| it.name()));
            let names = names.collect::<Vec<_>>().join(", ");
            invalid(format!("unexpected inference {side} {name:?}; the {side}s are {names}"))
        })
    }
}

fn find<T: Tensor>(name: &str) -> Option<T> {
    let named = |name: &str| T::ALL.iter().copied().find(|tensor| tensor.name() == name);
    let at = |ordinal: &str| T::ALL.get(ordinal.parse::<usize>().ok()?).copied();
    let element_of = |path| name.strip_prefix(path)?.strip_prefix('[')?.strip_suffix(']');
    let numbered = || {
        let (stem, ordinal) = name.rsplit_once("__")?;
        let tensor = at(ordinal)?;
        // A stem that means something has to agree with the ordinal.
        let agrees = match stem {
            Input::SIDE | Output::SIDE => stem == T::SIDE,
            _ => named(stem).is_none_or(|meant| meant.name() == tensor.name()),
        };
        agrees.then_some(tensor)
    };
    named(name)
        .or_else(|| at(element_of(T::PATHS.0)?))
        .or_else(|| named(element_of(T::PATHS.1)?))
        .or_else(|| (name == T::PATHS.0 && T::SIDE == Output::SIDE).then_some(T::ALL[0]))
        .or_else(numbered)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    Text,
    Stream,
    SamplingParameters,
    ExcludePrompt,
    MaxTokens,
    /// Asks for that output, as the clients of Triton's vLLM backend do.
    Return(Output),
}

impl Tensor for Input {
    const ALL: &[Self] = &[
        Self::Text,
        Self::Stream,
        Self::SamplingParameters,
        Self::ExcludePrompt,
        Self::MaxTokens,
        Self::Return(Output::FinishReason),
        Self::Return(Output::CumulativeLogprob),
        Self::Return(Output::Logprobs),
        Self::Return(Output::PromptTokens),
        Self::Return(Output::CompletionTokens),
    ];
    const SIDE: &str = "INPUT";
    const PATHS: (&str, &str) = ("ARGS", "KWARGS");

    fn name(self) -> &'static str {
        match self {
            Self::Text => "text_input",
            Self::Stream => "stream",
            Self::SamplingParameters => "sampling_parameters",
            Self::ExcludePrompt => "exclude_input_in_output",
            Self::MaxTokens => "max_tokens",
            Self::Return(Output::FinishReason) => "return_finish_reason",
            Self::Return(Output::CumulativeLogprob) => "return_cumulative_logprob",
            Self::Return(Output::Logprobs) => "return_logprobs",
            Self::Return(Output::PromptTokens) => "return_num_input_tokens",
            Self::Return(Output::CompletionTokens) => "return_num_output_tokens",
            Self::Return(Output::Text | Output::History) => unreachable!("no input asks for it"),
        }
    }

    fn datatype(self) -> Datatype {
        match self {
            Self::Text | Self::SamplingParameters => Datatype::Bytes,
            Self::Stream | Self::ExcludePrompt | Self::Return(_) => Datatype::Bool,
            Self::MaxTokens => Datatype::Int32,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Text,
    FinishReason,
    PromptTokens,
    CompletionTokens,
    /// A sequence's state: the token ids of all its inputs and answers.
    History,
    CumulativeLogprob,
    Logprobs,
}

impl Tensor for Output {
    const ALL: &[Self] = &[
        Self::Text,
        Self::FinishReason,
        Self::PromptTokens,
        Self::CompletionTokens,
        Self::History,
        Self::CumulativeLogprob,
        Self::Logprobs,
    ];
    const SIDE: &str = "OUTPUT";
    const PATHS: (&str, &str) = ("RESULT", "RESULT");

    fn name(self) -> &'static str {
        match self {
            Self::Text => "text_output",
            Self::FinishReason => "finish_reason",
            Self::PromptTokens => "num_input_tokens",
            Self::CompletionTokens => "num_output_tokens",
            Self::History => "history",
            Self::CumulativeLogprob => "cumulative_logprob",
            Self::Logprobs => "logprobs",
        }
    }

    fn datatype(self) -> Datatype {
        match self {
            Self::Text | Self::FinishReason | Self::Logprobs => Datatype::Bytes,
            Self::CumulativeLogprob => Datatype::Fp32,
            Self::PromptTokens | Self::CompletionTokens | Self::History => Datatype::Uint32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tensor_is_found_by_name_ordinal_or_path() {
        for name in ["stream", "INPUT__1", "ARGS[1]", "KWARGS[stream]", "stream__1", "x__y__1"] {
            assert_eq!(find(name), Some(Input::Stream), "{name}");
        }
        for name in ["OUTPUT__0", "RESULT", "RESULT[0]", "RESULT[text_output]", "answer__0"] {
            assert_eq!(find(name), Some(Output::Text), "{name}");
        }
        for name in
            ["", "ARGS", "INPUT__10", "OUTPUT__0", "ARGS[0][a]", "KWARGS[0]", "stream__0", "RESULT"]
        {
            assert_eq!(find::<Input>(name), None, "{name}");
        }
    }
}
