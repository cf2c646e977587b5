//! Keeps a client's own retries from feeding workers a request that has been found to crash them.

use std::collections::VecDeque;
use std::time::Duration;

use baton_core::Request;

pub const QUARANTINE_TIME: Duration = Duration::from_secs(600);
/// Beyond this, the oldest is let go early.
const PROMPTS_MAX: usize = 256;

#[derive(Debug)]
struct Entry {
    prompt_len: u32,
    digest: blake3::Hash,
    until: Duration,
}

/// Knows a request by model, cache key, prompt and images, since a retry may well have another seed.
#[derive(Debug, Default)]
pub struct Quarantine {
    entries: VecDeque<Entry>,
}

impl Quarantine {
    pub fn add(&mut self, fingerprint: &str, request: &Request, now: Duration) {
        if self.entries.len() == PROMPTS_MAX {
            self.entries.pop_front();
        }
        let (prompt_len, digest) = (request.prompt_len, digest(fingerprint, request));
        self.entries.push_back(Entry { prompt_len, digest, until: now + QUARANTINE_TIME });
    }

    pub fn holds(&self, fingerprint: &str, request: &Request, now: Duration) -> bool {
        let mut own = None;
        self.entries.iter().any(|entry| {
            now < entry.until
                && entry.prompt_len == request.prompt_len
                && entry.digest == *own.get_or_insert_with(|| digest(fingerprint, request))
        })
    }
}

fn digest(fingerprint: &str, request: &Request) -> blake3::Hash {
    let prompt = &request.tokens[..request.prompt_len as usize];
    let bytes: Vec<_> = prompt.iter().flat_map(|token| token.to_le_bytes()).collect();
    let mut hasher = blake3::Hasher::new_keyed(&request.cache_key.0);
    for image in &request.images {
        hasher.update(&image.digest.0);
    }
    hasher.update(&bytes).update(fingerprint.as_bytes()).finalize()
}
