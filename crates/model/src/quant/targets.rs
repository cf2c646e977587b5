//! The layers that a scheme of `compressed-tensors` is declared for.

use std::collections::HashSet;

use fancy_regex::Regex;

/// How a layer is targeted. A later kind overrides an earlier one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TargetKind {
    Class,
    Pattern,
    Name,
}

#[derive(Clone, Default)]
pub(super) struct Targets {
    /// Of layers, and of their classes.
    names: HashSet<String>,
    patterns: Vec<Regex>,
}

impl Targets {
    /// Targets only decide between schemes that fit a layer equally well. So a pattern that only
    /// Python can compile is no error, and matches nothing.
    pub fn new(targets: Vec<String>) -> Self {
        let patterns = targets.iter().filter_map(|target| target.strip_prefix("re:"));
        let patterns = patterns.filter_map(|x| Regex::new(&format!("^(?:{x})")).ok()).collect();
        Self { names: targets.into_iter().collect(), patterns }
    }

    /// `None` if the layer `module` is not among them.
    pub fn kind_for(&self, module: &str) -> Option<TargetKind> {
        if self.names.contains(module) {
            Some(TargetKind::Name)
        } else if self.patterns.iter().any(|pattern| pattern.is_match(module).unwrap_or(false)) {
            Some(TargetKind::Pattern)
        } else {
            self.names.contains("Linear").then_some(TargetKind::Class)
        }
    }
}
