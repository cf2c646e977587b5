//! The files of `kernels/`, each with the types that it shares with the host. `build.rs` writes them.
#![allow(dead_code, reason = "the device reads the fields")]

use baton_core::{LOGIT_BIASES_MAX, PAGE_TOKENS, STOP_TOKENS_MAX, TOP_LOGPROBS_MAX};

use super::Address;

/// What a kernel reads as -1.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct File {
    pub name: &'static str,
    pub text: &'static str,
}

impl File {
    /// The name of its kernel; `None` for a header.
    pub fn entry(self) -> Option<&'static str> {
        let declaration = self.text.lines().find(|line| line.starts_with("KERNEL "))?;
        declaration.rsplit_once('(')?.0.rsplit(' ').next()
    }
}

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
