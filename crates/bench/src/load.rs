//! How much is sent at once.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Workload;

/// That may be under way at once.
pub const CONVERSATIONS_MAX: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Load {
    /// A closed loop: each client starts a conversation when its last one has ended.
    Clients(u32),
    /// An open loop: conversations start at random moments, for this many requests a second.
    Rate(f64),
}

impl Load {
    pub fn amount(self) -> f64 {
        match self {
            Self::Clients(clients) => clients.into(),
            Self::Rate(rate) => rate,
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clients(clients) => write!(formatter, "{clients}"),
            // As `f32`, a sum such as 0.1 + 0.2 has no stray digit.
            Self::Rate(rate) => write!(formatter, "{}/s", *rate as f32),
        }
    }
}

/// The levels of load in one run.
#[derive(Clone, Debug, PartialEq)]
pub enum Loads {
    Clients(Vec<u32>),
    Rates(Vec<f64>),
    /// The fewest clients whose conversations, at their longest, add up to this many tokens.
    /// Shared prefixes do not count.
    WorkingSet(u64),
}

impl Loads {
    pub fn levels(&self, workload: &Workload) -> Result<Vec<Load>> {
        Ok(match self {
            Self::Clients(clients) => clients.iter().copied().map(Load::Clients).collect(),
            Self::Rates(rates) => rates.iter().copied().map(Load::Rate).collect(),
            Self::WorkingSet(tokens) => {
                let each = workload.context() - u64::from(workload.prefix_tokens);
                let clients = tokens.div_ceil(each);
                ensure!(
                    clients <= CONVERSATIONS_MAX.into(),
                    "a working set of {tokens} tokens takes {clients} conversations of {each}, and \
                     the limit is {CONVERSATIONS_MAX}; make them longer"
                );
                vec![Load::Clients(clients as u32)]
            }
        })
    }
}
