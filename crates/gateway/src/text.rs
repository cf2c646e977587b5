//! Tokenizers, each fetched and parsed once however many workers have it.

use std::collections::HashMap;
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

pub struct Texts {
    by_fingerprint: Mutex<HashMap<String, Arc<OnceCell<Text>>>>,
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
        self.cell(fingerprint).get_or_try_init(|| self.fetch(fingerprint, worker)).await.cloned()
    }

    fn cell(&self, fingerprint: &str) -> Arc<OnceCell<Text>> {
        let mut cells = self.by_fingerprint.lock().expect("not poisoned");
        let cell = cells.entry(fingerprint.to_owned()).or_default().clone();
        if cells.len() > KEPT_MAX {
            let is_used = |text: &Text| Arc::strong_count(&text.tokenizer) > 1;
            cells.retain(|_, cell| Arc::strong_count(cell) > 1 || cell.get().is_some_and(is_used));
        }
        cell
    }

    async fn fetch(
        &self,
        fingerprint: &str,
        mut worker: WorkerClient<Channel>,
    ) -> Result<Text, LinkError> {
        let call = worker.get_text_files(v1::GetTextFilesRequest {});
        let answer = tokio::time::timeout(FETCH_TIMEOUT, call).await;
        let answer = answer.map_err(|_| LinkError::Silent(FETCH_TIMEOUT))??.into_inner();
        if answer.fingerprint != fingerprint {
            return Err(LinkError::Replaced);
        }
        let jobs = self.jobs.clone();
        // Parsing can take a second.
        let parse = move || {
            let file = |name: &str| answer.files.get(name).map(Vec::as_slice);
            let tokenizer = Arc::new(Tokenizer::from_files(file).map_err(unusable)?);
            let digest = blake3::hash(file("tokenizer.json").unwrap_or_default());
            Ok(Text { tokenizer, tokenizer_fingerprint: digest.to_string(), jobs })
        };
        tokio::task::spawn_blocking(parse).await.map_err(unusable)?
    }
}

fn unusable(error: impl ToString) -> LinkError {
    LinkError::Tokenizer(error.to_string())
}
