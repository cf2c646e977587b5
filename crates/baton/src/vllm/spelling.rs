//! From words to settings, in each spelling that vLLM's parser takes.

use std::any::TypeId;
use std::ffi::{OsStr, OsString};
use std::iter;

use clap::{Arg, ArgAction, Command};

use super::rules::{Arity, Rule};
use super::table::{OBEYED, SHORT_FORMS};

/// A flag under its one name, with what it was given.
#[derive(Clone, Debug)]
pub struct Setting {
    pub name: String,
    /// What followed the name after a dot: a place in the flag's JSON object.
    pub path: Option<String>,
    pub arity: Arity,
    /// A switch has `true` or `false`.
    pub values: Vec<OsString>,
    is_negated: bool,
}

impl Setting {
    pub fn new(name: &str, arity: Arity) -> Self {
        Self { name: name.into(), path: None, arity, values: Vec::new(), is_negated: false }
    }

    pub fn with(mut self, values: Vec<OsString>) -> Result<Self, String> {
        self.values = values;
        if self.arity == Arity::Switch {
            let wrong = || format!("--{} is a switch, so it is true or false", self.name);
            let is_on = is_on(&self.values).ok_or_else(wrong)?;
            self.values = vec![(is_on != self.is_negated).to_string().into()];
        }
        Ok(self)
    }

    pub fn text(&self) -> String {
        self.values.join(OsStr::new(" ")).to_string_lossy().into_owned()
    }

    /// Whether it leaves no room for `other`, which comes from a weaker source.
    pub fn overrides(&self, other: &Self) -> bool {
        let are_switches = self.arity == Arity::Switch && other.arity == Arity::Switch;
        let [mine, theirs] = [self, other].map(|it| it.name.trim_start_matches("no-"));
        self.path.is_none() && (self.name == other.name || are_switches && mine == theirs)
    }
}

fn is_on(values: &[OsString]) -> Option<bool> {
    let [value] = values else { return values.is_empty().then_some(true) };
    match value.to_str()?.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// The names that `serve` or `worker` answers to.
pub struct Names<'a>(pub &'a Command);

impl Names<'_> {
    /// The settings among `words`, and the other words: the model, and what clap has to explain.
    pub fn split(&self, words: &[OsString]) -> Result<(Vec<Setting>, Vec<OsString>), String> {
        let (mut settings, mut others) = (Vec::new(), Vec::new());
        let mut words = words.iter().cloned().peekable();
        while let Some(word) = words.next() {
            let (flag, attached) = cut(word.to_str().unwrap_or_default());
            let Some(setting) = self.setting(flag) else {
                others.push(word);
                continue;
            };
            let most = match setting.arity {
                Arity::Switch => 0,
                Arity::One | Arity::Repeated => 1,
                Arity::Many => usize::MAX,
            };
            let takes_dashes = self.own(&setting.name).is_some_and(Arg::is_allow_hyphen_values_set);
            let next_value = || words.next_if(|word| takes_dashes || !is_flag(word));
            let following = iter::from_fn(next_value).take(most);
            let values = attached.map_or_else(|| following.collect(), |value| vec![value.into()]);
            settings.push(setting.with(values)?);
        }
        Ok((settings, others))
    }

    /// What `flag` stands for, as yet without values.
    pub fn setting(&self, flag: &str) -> Option<Setting> {
        let (flag, path) = cut_path(flag);
        let flag = flag.replace('_', "-");
        let long = SHORT_FORMS.iter().find(|(short, _)| *short == flag).map_or(&*flag, |it| it.1);
        let (long, implied) = cut_path(long);
        let name = long.strip_prefix("--")?;
        let setting = self.exact(name).or_else(|| self.negation(name));
        let setting = setting.or_else(|| self.abbreviation(name))?;
        match path.or(implied) {
            None => Some(setting),
            Some(_) if setting.arity != Arity::One => None,
            Some(path) => Some(Setting { path: Some(path.into()), ..setting }),
        }
    }

    /// Baton's own flag of that name or alias.
    pub fn own(&self, name: &str) -> Option<&Arg> {
        let has_alias = |arg: &Arg| arg.get_all_aliases().is_some_and(|all| all.contains(&name));
        self.0.get_arguments().find(|arg| arg.get_long() == Some(name) || has_alias(arg))
    }

    /// Whether `None` gives the flag its default. A key or a certificate that went missing from a
    /// generated line must not open a port.
    pub fn can_be_unset(&self, name: &str) -> bool {
        let mut shared = OBEYED.split_whitespace().filter_map(|flag| self.own(flag));
        let is_guard = |arg: &Arg| arg.get_help_heading() == Some("Security");
        Rule::find(name).is_some()
            || shared.any(|arg| arg.get_long() == Some(name) && !is_guard(arg))
    }

    /// Whether it is one of Baton's flags, with values of type `T`.
    pub fn takes<T: 'static>(&self, name: &str) -> bool {
        self.own(name).is_some_and(|arg| arg.get_value_parser().type_id() == TypeId::of::<T>())
    }

    fn exact(&self, name: &str) -> Option<Setting> {
        let Some(arg) = self.own(name) else {
            let arity = Rule::find(name).map(|rule| rule.arity);
            return Some(Setting::new(name, arity.or((name == "model").then_some(Arity::One))?));
        };
        let arity = match arg.get_num_args()?.max_values() {
            0 => Arity::Switch,
            1 if matches!(arg.get_action(), ArgAction::Append) => Arity::Repeated,
            1 => Arity::One,
            _ => Arity::Many,
        };
        Some(Setting::new(arg.get_long()?, arity))
    }

    /// `--no-x` turns `--x` off, and `--enable-x` and `--disable-x` turn off each other.
    fn negation(&self, name: &str) -> Option<Setting> {
        let opposites = [("no-", ""), ("enable-", "disable-"), ("disable-", "enable-")];
        let opposite = |(from, to)| Some(format!("{to}{}", name.strip_prefix::<&str>(from)?));
        let name = opposites.into_iter().find_map(opposite)?;
        let switch = self.exact(&name).filter(|it| it.arity == Arity::Switch)?;
        Some(Setting { is_negated: true, ..switch })
    }

    /// The start of exactly one of vLLM's flags. Baton's own are not shortened, or a flag of
    /// another command could be taken for a longer one.
    fn abbreviation(&self, start: &str) -> Option<Setting> {
        let all = Rule::all().map(|rule| rule.flag()).chain(OBEYED.split_whitespace());
        let mut fitting = all.filter(|name| name.starts_with(start));
        let name = fitting.next()?;
        fitting.all(|other| other == name).then(|| self.exact(name))?
    }
}

/// A flag, and the value that is part of its word, as in `--port=80` and `-O3`.
fn cut(word: &str) -> (&str, Option<&str>) {
    match word.split_once('=') {
        Some(("--help", _topic)) => ("--help", None),
        Some((flag, value)) => (flag, Some(value)),
        None if word.starts_with("-O") && word.len() > 2 && !word.contains('.') => {
            ("-O", Some(&word[2..]))
        }
        None => (word, None),
    }
}

fn cut_path(flag: &str) -> (&str, Option<&str>) {
    flag.split_once('.').map_or((flag, None), |(flag, path)| (flag, Some(path)))
}

/// A negative number is a value.
fn is_flag(word: &OsStr) -> bool {
    let word = word.to_string_lossy();
    word.starts_with('-') && word.len() > 1 && word.parse::<f64>().is_err()
}
