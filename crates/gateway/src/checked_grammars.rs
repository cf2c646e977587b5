//! Remembers the grammars that have passed their check, since each check starts a process.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const CHECKED_GRAMMARS_MAX: usize = 256;

/// The grammars that passed their check most recently, the latest last.
#[derive(Default)]
pub struct CheckedGrammars(Mutex<VecDeque<Arc<str>>>);

impl CheckedGrammars {
    pub fn find(&self, grammar: &str) -> Option<Arc<str>> {
        let mut known = self.0.lock().expect("not poisoned");
        let at = known.iter().rposition(|it| **it == *grammar)?;
        let found = known.remove(at)?;
        known.push_back(found.clone());
        Some(found)
    }

    pub fn insert(&self, grammar: Arc<str>) {
        let mut known = self.0.lock().expect("not poisoned");
        if known.len() == CHECKED_GRAMMARS_MAX {
            known.pop_front();
        }
        known.push_back(grammar);
    }
}
