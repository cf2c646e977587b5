//! Model folders as users have them.

mod adapters;
mod changes;
mod config;
mod drafters;
mod experts;
mod families;
mod folder;
mod fp8;
mod generation;
mod gpt_oss;
mod hybrid;
mod latent;
mod packed;
mod tiktoken;
mod updates;
mod weights;
