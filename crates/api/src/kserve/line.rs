//! Keeps the requests of a sequence in the order in which they reached this gateway.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_sessions::SessionKey;
use tokio::sync::watch;

/// The numbers of each sequence's unfinished requests, in the order of their arrival.
type Numbers = HashMap<SessionKey, watch::Sender<VecDeque<u64>>>;

#[derive(Clone, Default)]
pub struct Lines(Arc<Mutex<Numbers>>);

impl Lines {
    pub fn enter(&self, key: SessionKey) -> Ticket {
        let mut lines = self.lock();
        let line = lines.entry(key.clone()).or_default();
        let mut number = 0;
        line.send_modify(|numbers| {
            number = numbers.back().map_or(0, |last| last + 1);
            numbers.push_back(number);
        });
        Ticket { lines: self.clone(), key, line: line.subscribe(), number }
    }

    /// A destructor takes the lock too, so poison is ignored.
    fn lock(&self) -> MutexGuard<'_, Numbers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A place in a sequence's line, which the next request waits for until this is dropped.
pub struct Ticket {
    lines: Lines,
    key: SessionKey,
    line: watch::Receiver<VecDeque<u64>>,
    number: u64,
}

impl Ticket {
    /// Resolves once the requests ahead have ended.
    pub async fn first(&mut self) {
        let number = self.number;
        let first = self.line.wait_for(|numbers| numbers.front() == Some(&number)).await;
        first.expect("a line outlives its tickets");
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (mut lines, key) = (self.lines.lock(), &self.key);
        lines[key].send_modify(|numbers| numbers.retain(|&number| number != self.number));
        if lines[key].borrow().is_empty() {
            lines.remove(key);
        }
    }
}
