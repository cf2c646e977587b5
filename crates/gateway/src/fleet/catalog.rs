//! The models that a gateway knows, whether or not they have a worker now.

use std::collections::{BTreeMap, BTreeSet};

/// Names and aliases, apart from those that the operator gave. A model beyond them is known only
/// while it has a worker.
const NAMES_MAX: usize = 1024;

#[derive(Default)]
pub struct Catalog {
    /// The operator's. Any of them may turn out to be an alias.
    pub expected: BTreeSet<String>,
    /// The language model that each name or alias stands for.
    names: BTreeMap<String, String>,
    /// The models of the cluster's repositories.
    pub tensor_models: BTreeSet<String>,
    /// Whether the cluster has said which models it has.
    is_listed: bool,
}

impl Catalog {
    /// A model's own name goes before another's alias.
    pub fn add(&mut self, model: &str, aliases: &[String]) {
        if self.names.len() < NAMES_MAX {
            self.names.insert(model.to_owned(), model.to_owned());
        }
        for alias in aliases.iter().take(NAMES_MAX - self.names.len()) {
            self.names.entry(alias.clone()).or_insert_with(|| model.to_owned());
        }
    }

    /// Forgets all but these models, each with its aliases, and the expected ones.
    pub fn set(&mut self, models: impl IntoIterator<Item = (String, Vec<String>)>) {
        self.names.clear();
        models.into_iter().for_each(|(model, aliases)| self.add(&model, &aliases));
        self.is_listed = true;
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn has_language_model(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    pub fn is_only_expected(&self, name: &str) -> bool {
        self.expected.contains(name) && !self.has_language_model(name)
    }

    pub fn resolve(&self, name: &str) -> Option<&str> {
        self.names.get(name).or(self.expected.get(name)).map(String::as_str)
    }

    /// All that [`Self::resolve`] knows.
    pub fn names(&self) -> BTreeSet<&str> {
        self.names.keys().chain(&self.expected).map(String::as_str).collect()
    }

    /// Without aliases, unless they are expected.
    pub fn models(&self) -> BTreeSet<&str> {
        self.names.values().chain(&self.expected).map(String::as_str).collect()
    }

    /// What a request means that names no model while none has a worker: the only one that is
    /// expected, or else the only one that there is.
    pub fn only_model(&self) -> Option<&str> {
        let expected = BTreeSet::from_iter(self.expected.iter().filter_map(|it| self.resolve(it)));
        let models = if expected.is_empty() { self.models() } else { expected };
        models.first().copied().filter(|_| models.len() == 1)
    }
}
