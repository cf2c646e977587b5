//! Real prompts from a file, for measurements that depend on the text, such as speculation.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "a text or a list of token ids")]
pub(crate) enum Prompt {
    /// A user's message.
    Message(String),
    Tokens(Vec<u32>),
}

/// A report names the file, but does not hold its prompts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prompts {
    pub source: String,
    #[serde(skip)]
    items: Vec<Prompt>,
}

impl Prompts {
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path)?;
        let items: Vec<Prompt> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .context("it must be a JSON list of texts, or of lists of token ids")?;
        ensure!(!items.is_empty(), "its list is empty");
        Ok(Self { source: path.display().to_string(), items })
    }

    /// After the last prompt comes the first again.
    pub(crate) fn get(&self, index: u64) -> Option<&Prompt> {
        self.items.get((index as usize).checked_rem(self.items.len())?)
    }
}
