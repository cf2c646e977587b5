//! What to tell someone who has typed a flag that does not exist.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command, Error};

/// Replaces the parser's advice to pass an unknown flag as a value. A tip names only flags that
/// exist, because the word that was typed may be a secret.
pub fn improve(mut error: Error, baton: &Command, words: &[OsString]) -> Error {
    let (ErrorKind::UnknownArgument, Some(ContextValue::String(unknown))) =
        (error.kind(), error.get(ContextKind::InvalidArg))
    else {
        return error;
    };
    let mut words = words.iter().filter_map(|word| word.to_str());
    let Some(command) = words.find_map(|word| baton.find_subcommand(word)) else { return error };
    // Of `-port`, the parser reports only `-p`.
    let is_short = !unknown.starts_with("--");
    let typed = words.find(|word| is_short && word.starts_with(unknown)).unwrap_or(unknown);
    if !typed.starts_with('-') {
        return error;
    }
    let name = typed.trim_start_matches('-').split('=').next().unwrap_or_default();
    let tip = match tip(name, command, baton) {
        Some(tip) => tip,
        None if error.get(ContextKind::SuggestedArg).is_some() => return error,
        None => format!("'baton {} --help' lists the flags", command.get_name()),
    };
    error.remove(ContextKind::SuggestedArg);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}

fn tip(name: &str, command: &Command, baton: &Command) -> Option<String> {
    let has = |command: &Command, name| flags(command).any(|flag| flag == name);
    if has(command, name) {
        return Some(format!("write it with two dashes: '--{name}'"));
    }
    if let Some(other) = baton.get_subcommands().find(|other| has(other, name)) {
        return Some(format!("'--{name}' is a flag of 'baton {}'", other.get_name()));
    }
    let has_every_word =
        |flag: &&str| name.split(['-', '_']).all(|word| flag.split('-').any(|it| it == word));
    let longer: Vec<_> = flags(command).filter(has_every_word).collect();
    (!longer.is_empty()).then(|| format!("did you mean '--{}'?", longer.join("' or '--")))
}

/// Those that `--help` shows.
fn flags(command: &Command) -> impl Iterator<Item = &str> {
    command.get_arguments().filter(|arg| !arg.is_hide_set()).filter_map(Arg::get_long)
}

#[cfg(test)]
mod tests {
    use crate::cli::Cli;

    #[test]
    fn a_mistyped_flag_gets_a_tip_that_helps() {
        for (flags, want) in [
            ("-X3", "'baton serve --help' lists the flags"),
            ("--frobnicate", "'baton serve --help' lists the flags"),
            ("--api-key a -s3cret", "'baton serve --help' lists the flags"),
            ("-port=80", "write it with two dashes: '--port'"),
            ("--max-len 9", "did you mean '--max-model-len'?"),
            ("--max-modle-len 9", "a similar argument exists: '--max-model-len'"),
            ("--role prefill", "'--role' is a flag of 'baton worker'"),
            ("--max_len 9", "did you mean '--max-model-len'?"),
        ] {
            let words = ["baton", "serve", "model"].into_iter().chain(flags.split(' '));
            let message = Cli::read(words.map(Into::into), &|_| None).unwrap_err().to_string();
            let tips = message.lines().filter_map(|line| line.trim().strip_prefix("tip: "));
            assert_eq!(tips.collect::<Vec<_>>(), [want], "{message}");
            assert!(!message.contains("s3cret"), "{message}");
        }
    }
}
