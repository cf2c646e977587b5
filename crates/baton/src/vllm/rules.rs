//! Whether a flag that Baton lacks is passed over or refused.

use std::fmt;

use super::table::{IGNORED, REFUSED};

/// How many values follow a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    Switch,
    One,
    /// One each time, and they add up.
    Repeated,
    Many,
}

impl Arity {
    pub fn adds_up(self) -> bool {
        matches!(self, Self::Repeated | Self::Many)
    }
}

/// An entry of the table.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// A flag, or `flag.key`.
    pub name: &'static str,
    pub arity: Arity,
    /// The values that are not refused, between bars; `None` if no value is.
    pub harmless: Option<&'static str>,
    pub reason: &'static str,
}

impl Rule {
    pub fn all() -> impl Iterator<Item = Self> {
        let of = |groups: &'static [(&str, &str)], is_refused| {
            groups.iter().flat_map(move |&(reason, entries)| {
                entries.split_whitespace().map(move |entry| Self::read(entry, reason, is_refused))
            })
        };
        of(IGNORED, false).chain(of(REFUSED, true))
    }

    fn read(entry: &'static str, reason: &'static str, is_refused: bool) -> Self {
        let (name, arity, harmless) = match entry.split_once('=') {
            None => (entry, Arity::Switch, "false"),
            Some((name, "...")) => (name, Arity::Many, ""),
            Some((name, values)) => (name, Arity::One, values),
        };
        Self { name, arity, harmless: is_refused.then_some(harmless), reason }
    }

    pub fn find(name: &str) -> Option<Self> {
        Self::all().find(|rule| rule.name == name)
    }

    /// The flag that it is about, or about whose key.
    pub fn flag(&self) -> &'static str {
        self.name.split_once('.').map_or(self.name, |(flag, _)| flag)
    }

    /// `value_of` looks up another flag of the line.
    fn allows(&self, value: &str, value_of: &dyn Fn(&str) -> Option<String>) -> bool {
        let Some(harmless) = self.harmless else { return true };
        let is_met = |pattern: &str| match pattern.split_at_checked(1) {
            Some(("*", end)) => value.ends_with(end),
            Some(("@", other)) => value_of(other).is_some_and(|same| same == value),
            _ => value == pattern,
        };
        harmless.split('|').any(is_met)
    }

    /// It does not repeat the value, which may be a secret.
    fn refusal(&self) -> String {
        let Self { name, reason, .. } = self;
        match self.limit() {
            Some(limit) => format!("--{name} can only be {limit}: {reason}"),
            None => format!("--{name} is not supported: {reason}"),
        }
    }

    /// The harmless values in words, if a refused flag has any.
    pub fn limit(&self) -> Option<String> {
        let values = self.harmless.filter(|it| !it.is_empty() && self.arity != Arity::Switch)?;
        Some(values.replace('|', " or ").replace('@', "the same as --"))
    }
}

/// The flags of a line that were accepted and change nothing.
#[derive(Debug, Default)]
pub struct Ignored(Vec<(Rule, String)>);

impl Ignored {
    /// The error names every flag that is refused, so that one look at the line is enough.
    pub fn judge(
        given: Vec<(Rule, String)>,
        value_of: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let refused = given.iter().filter(|(rule, value)| !rule.allows(value, value_of));
        let refusals: Vec<_> = refused.map(|(rule, _)| rule.refusal()).collect();
        if !refusals.is_empty() {
            return Err(refusals.join("\n       "));
        }
        Ok(Self(given))
    }

    pub fn report(&self) {
        if !self.0.is_empty() {
            tracing::info!("these flags of vLLM change nothing here: {self}");
        }
    }
}

impl fmt::Display for Ignored {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut groups: Vec<(&str, String)> = Vec::new();
        for (rule, value) in &self.0 {
            let why = if rule.harmless.is_some() { "as it is anyway" } else { rule.reason };
            let is_off =
                rule.arity == Arity::Switch && rule.flag() == rule.name && value == "false";
            let flag = format!("--{}{} ", if is_off { "no-" } else { "" }, rule.name);
            match groups.iter_mut().find(|group| group.0 == why) {
                Some((_, flags)) => *flags += &flag,
                None => groups.push((why, flag)),
            }
        }
        let groups: Vec<_> = groups.iter().map(|(why, flags)| format!("{flags}({why})")).collect();
        f.write_str(&groups.join(", "))
    }
}
