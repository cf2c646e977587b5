//! Tokenizers, each fetched and parsed once however many workers have it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_net::Channel;
use baton_proto::v1;
use baton_proto::v1::worker_client::WorkerClient;
use baton_text::Tokenizer;
use tokio::sync::OnceCell;

use crate::LinkError;
use crate::jobs::Jobs;

/// Beyond this many, the tokenizers that no worker or request uses are dropped.
const KEPT_MAX: usize = 4;
/// For files of some tens of megabytes. Links to other workers of the model wait meanwhile.
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Text {
    pub tokenizer: Arc<Tokenizer>,
    /// Equal for models to which the same token ids mean the same text.
    pub tokenizer_fingerprint: String,
    pub jobs: Arc<Jobs>,
}

/// With a hash of the files that it was parsed from.
type Cell = Arc<OnceCell<(blake3::Hash, Text)>>;

pub struct Texts {
    by_fingerprint: Mutex<HashMap<String, Cell>>,
    jobs: Arc<Jobs>,
}

impl Texts {
    pub fn new() -> Self {
        Self { by_fingerprint: Mutex::default(), jobs: Arc::new(Jobs::new()) }
    }

    /// Asks `worker` only if no other worker with that fingerprint has been asked.
    pub async fn get(
        &self,
        fingerprint: &str,
        worker: WorkerClient<Channel>,
    ) -> Result<Text, LinkError> {
        let cell = self.cell(fingerprint);
        Ok(cell.get_or_try_init(|| self.fetch(fingerprint, worker)).await?.1.clone())
    }

    fn cell(&self, fingerprint: &str) -> Cell {
        let mut cells = self.by_fingerprint.lock().expect("not poisoned");
        let cell = cells.entry(fingerprint.to_owned()).or_default().clone();
        if cells.len() > KEPT_MAX {
            let is_used = |(_, text): &(_, Text)| Arc::strong_count(&text.tokenizer) > 1;
            cells.retain(|_, cell| Arc::strong_count(cell) > 1 || cell.get().is_some_and(is_used));
        }
        cell
    }

    /// New weights have a new fingerprint, and usually the same files. Only one cell has a tokenizer,
    /// or it would always count as used.
    fn take_parsed(&self, hash: blake3::Hash) -> Option<(blake3::Hash, Text)> {
        let mut cells = self.by_fingerprint.lock().expect("not poisoned");
        let mut alike = cells.extract_if(|_, cell| cell.get().is_some_and(|(its, _)| *its == hash));
        alike.next()?.1.get().cloned()
    }

    async fn fetch(
        &self,
        fingerprint: &str,
        mut worker: WorkerClient<Channel>,
    ) -> Result<(blake3::Hash, Text), LinkError> {
        let call = worker.get_text_files(v1::GetTextFilesRequest {});
        let answer = tokio::time::timeout(FETCH_TIMEOUT, call).await;
        let answer = answer.map_err(|_| LinkError::Silent(FETCH_TIMEOUT))??.into_inner();
        if answer.fingerprint != fingerprint {
            return Err(LinkError::Replaced);
        }
        let (jobs, hash) = (self.jobs.clone(), hash_of(&answer.files));
        if let Some(parsed) = self.take_parsed(hash) {
            return Ok(parsed);
        }
        // Parsing can take a second.
        let parse = move || {
            let file = |name: &str| answer.files.get(name).map(Vec::as_slice);
            let tokenizer = Arc::new(Tokenizer::from_files(file).map_err(unusable)?);
            let digest = blake3::hash(file("tokenizer.json").unwrap_or_default());
            Ok((hash, Text { tokenizer, tokenizer_fingerprint: digest.to_string(), jobs }))
        };
        tokio::task::spawn_blocking(parse).await.map_err(unusable)?
    }
}

fn hash_of(files: &HashMap<String, Vec<u8>>) -> blake3::Hash {
    let hashes = BTreeMap::from_iter(files.iter().map(|(name, file)| (name, blake3::hash(file))));
    blake3::hash(format!("{hashes:?}").as_bytes())
}

fn unusable(error: impl ToString) -> LinkError {
    LinkError::Tokenizer(error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::text_files;

    #[test]
    fn a_tokenizer_passes_to_the_next_fingerprint_with_the_same_files() {
        let (texts, mut files) = (Texts::new(), text_files());
        let tokenizer = Tokenizer::from_files(|name| files.get(name).map(Vec::as_slice)).unwrap();
        let (tokenizer, jobs) = (Arc::new(tokenizer), texts.jobs.clone());
        let text = Text { tokenizer, tokenizer_fingerprint: String::new(), jobs };
        assert!(texts.cell("old").set((hash_of(&files), text)).is_ok());

        files.insert("chat_template.jinja".into(), "another".into());
        assert!(texts.take_parsed(hash_of(&files)).is_none());
        let (_, taken) = texts.take_parsed(hash_of(&text_files())).unwrap();
        assert_eq!(Arc::strong_count(&taken.tokenizer), 1);
    }
}
