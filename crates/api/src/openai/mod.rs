//! OpenAI's JSON with vLLM's extensions: the options of a request, log-probabilities and errors.
//! Every HTTP API builds on it, and so do KServe's sampling parameters over gRPC.

pub mod error;
pub mod fields;
pub mod logprobs;
pub mod options;
pub mod structured;
