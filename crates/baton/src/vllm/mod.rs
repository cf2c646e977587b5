//! Turns a vLLM launch line into Baton's, before clap reads it.
//! Invariant: a flag is obeyed, named in the log or refused. None is dropped in silence.

mod config;
mod objects;
mod rules;
mod spelling;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;

use clap::Command;

use self::rules::Arity;
pub use self::rules::{Ignored, Rule};
use self::spelling::{Names, Setting};
use crate::variables::{Variables, is_setting, variable_of};

/// Python's word for no value, which gives a flag its default.
const UNSET: &str = "None";

#[derive(Default)]
pub struct Line {
    /// With none but Baton's own flags.
    pub words: Vec<OsString>,
    /// The variables of flags that the line turns off, which clap would otherwise fall back on.
    pub overridden: Vec<String>,
    pub ignored: Ignored,
}

/// Only the lines of `serve` and `worker` change. `baton` must have been built.
pub fn translate(words: &[OsString], baton: &Command, variable: Variables) -> Result<Line, String> {
    let Some((at, command)) = model_command(words, baton) else {
        return Ok(Line { words: words.to_vec(), ..Line::default() });
    };
    let names = Names(command);
    let rest = [&words[1..at], &words[at + 1..]].concat();
    let (flags, literal) =
        rest.split_at(rest.iter().position(|it| it == "--").unwrap_or(rest.len()));
    let (given, mut others) = names.split(flags)?;
    let has_model_flag = given.iter().any(|it| it.name == "model");
    let mut settings = objects::assemble(with_weaker_sources(given, &names, variable)?)?;

    // A model on the line wins over the file's. Two on the line are an error, which clap reports.
    let named = settings.extract_if(.., |it| it.name == "model").last();
    if has_model_flag || others.is_empty() && literal.is_empty() {
        others.splice(..0, named.into_iter().flat_map(|it| it.values));
    }
    let value_of = |name: &str| match name {
        "model" => Some(others.first()?.to_string_lossy().into_owned()),
        _ => settings.iter().find(|it| it.name == name).map(Setting::text),
    };

    let start = [&words[0], &words[at]].into_iter().chain(&others).cloned().collect();
    let (mut line, mut lacking) = (Line { words: start, ..Line::default() }, Vec::new());
    for mut setting in settings.iter().cloned() {
        lacking.extend(objects::take_keys(&mut setting));
        match Rule::find(&setting.name) {
            _ if setting.values == [UNSET] && names.can_be_unset(&setting.name) => {
                line.overridden.push(variable_of(&setting.name));
            }
            Some(rule) if setting.values.is_empty() => {
                return Err(format!("--{} needs a value", rule.name));
            }
            Some(rule) => lacking.push((rule, setting.text())),
            None => line.add(setting, &names),
        }
    }
    line.words.extend_from_slice(literal);
    Ok(Line { ignored: Ignored::judge(lacking, &value_of)?, ..line })
}

/// Where `serve` or `worker` stands. Each flag that may come before it takes one value.
fn model_command<'a>(words: &[OsString], baton: &'a Command) -> Option<(usize, &'a Command)> {
    let mut at = 1;
    while let Some(flag) = words.get(at)?.to_str()?.strip_prefix("--") {
        at += match flag {
            "" | "help" | "version" => return None,
            _ if flag.contains('=') => 1,
            _ => 2,
        };
    }
    let command = baton.find_subcommand(&words[at])?;
    ["serve", "worker"].contains(&command.get_name()).then_some((at, command))
}

/// The line wins over the file of `--config`, and that over variables. Of the flags that it will
/// see, clap reads the variables itself.
fn with_weaker_sources(
    given: Vec<Setting>,
    names: &Names,
    variable: Variables,
) -> Result<Vec<Setting>, String> {
    let flags: BTreeSet<_> = Rule::all().map(|rule| rule.flag()).chain(["config"]).collect();
    let from_variable = |flag: &str| {
        let value = variable(&variable_of(flag)).filter(|it| is_setting(&it.to_string_lossy()))?;
        Some(names.setting(&format!("--{flag}"))?.with(vec![value]))
    };
    let variables: Vec<_> =
        flags.into_iter().filter_map(from_variable).collect::<Result<_, _>>()?;
    if given.iter().filter(|it| it.name == "config").count() > 1 {
        return Err("--config is given twice; put the settings in one file".into());
    }
    let config = given.iter().chain(&variables).find(|it| it.name == "config");
    let path = config.and_then(|config| config.values.first());
    let file = path.map(|path| config::read(path.as_ref(), names)).transpose()?;

    let mut settings: Vec<Setting> = Vec::new();
    for source in [variables, file.unwrap_or_default(), given] {
        settings.retain(|weaker| !source.iter().any(|it| it.overrides(weaker)));
        for setting in source {
            // The last of a repeated flag counts.
            if setting.path.is_none() && !setting.arity.adds_up() {
                settings.retain(|it| it.name != setting.name || it.path.is_some());
            }
            settings.push(setting);
        }
    }
    Ok(settings)
}

impl Line {
    /// Adds one of Baton's own flags.
    fn add(&mut self, Setting { name, arity, values, .. }: Setting, names: &Names) {
        let flag = OsString::from(format!("--{name}"));
        let with_value = |value| [flag.clone(), value].join("=".as_ref());
        match arity {
            Arity::Switch if values == ["false"] => {
                if names.own(&format!("no-{name}")).is_some() {
                    self.add_switch(format!("--no-{name}").into());
                }
                self.overridden.push(variable_of(&name));
            }
            Arity::Switch => self.add_switch(flag),
            _ if values.is_empty() => self.words.push(flag),
            _ => self.words.extend(values.into_iter().map(with_value)),
        }
    }

    fn add_switch(&mut self, flag: OsString) {
        if !self.words.contains(&flag) {
            self.words.push(flag);
        }
    }
}
