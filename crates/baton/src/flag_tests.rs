//! Holds two files to the flags: the manual's tables, and the list of what was released.
//! With `UPDATE_EXPECT=1` these tests write the files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::builder::PossibleValue;
use clap::{Arg, ArgAction, Command};

use crate::variables::variable_of;
use crate::vllm::Rule;

const MANUAL: &str = "docs/reference/flags.md";
/// Lines of a spelling, a colon and the commands that take it.
const RELEASED: &str = "tests/released/flags.txt";
/// `<!-- flags: HEADING -->` stands before a table. `chat/HEADING` is that of one command.
const MARK: &str = "<!-- flags: ";
const SERVERS: [&str; 3] = ["serve", "worker", "gateway"];

/// Each command, with the global flags among its own.
fn commands() -> Vec<Command> {
    let mut baton = crate::cli::command(&|_| None).disable_help_subcommand(true);
    baton.build();
    baton.get_subcommands().cloned().collect()
}

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(name)
}

#[track_caller]
fn expect_file(name: &str, want: &str) {
    if env::var_os("UPDATE_EXPECT").is_some() {
        fs::write(path(name), want).unwrap();
    }
    let is_current = fs::read_to_string(path(name)).unwrap() == want;
    assert!(is_current, "{name} is out of date; run `UPDATE_EXPECT=1 cargo test flag_tests`");
}

/// Every way to give `arg`: its names, its variable and its named values.
fn spellings(arg: &Arg) -> Vec<String> {
    let name = arg.get_long().map_or(arg.get_id().to_string(), |long| format!("--{long}"));
    let variable = arg.get_env().map(|variable| format!("{name} {}", variable.display()));
    let mut all = vec![variable.unwrap_or(name.clone())];
    all.extend(arg.get_all_aliases().into_iter().flatten().map(|alias| format!("--{alias}")));
    for value in arg.get_possible_values() {
        all.extend(value.get_name_and_aliases().map(|value| format!("{name}={value}")));
    }
    all
}

#[test]
fn no_released_flag_has_gone() {
    let mut today = BTreeMap::<String, Vec<String>>::new();
    for Rule { name, .. } in Rule::all().filter(|rule| rule.flag() == rule.name) {
        let spelling = format!("--{name} {}", variable_of(name));
        today.insert(spelling, vec!["serve".into(), "worker".into()]);
    }
    for command in commands() {
        for spelling in command.get_arguments().flat_map(spellings) {
            today.entry(spelling).or_default().push(command.get_name().into());
        }
    }
    for line in fs::read_to_string(path(RELEASED)).unwrap().lines() {
        let (spelling, released) = line.split_once(": ").unwrap();
        for command in released.split(' ') {
            let is_kept = today.get(spelling).is_some_and(|all| all.contains(&command.into()));
            assert!(is_kept, "`baton {command}` has lost `{spelling}`");
        }
    }
    let lines = today.iter().map(|(spelling, all)| format!("{spelling}: {}\n", all.join(" ")));
    expect_file(RELEASED, &lines.collect::<String>());
}

/// The table that a flag belongs in, if it is one that `--help` shows.
fn table_of(command: &Command, arg: &Arg) -> Option<String> {
    let is_shown = !arg.is_hide_set() && !matches!(arg.get_action(), ArgAction::Help);
    let heading = arg.get_help_heading().unwrap_or("Options");
    match command.get_name() {
        _ if !is_shown || arg.is_positional() => None,
        name if SERVERS.contains(&name) || arg.is_global_set() => Some(heading.into()),
        _ if heading == "Security" => Some("clients/Security".into()),
        name => Some(format!("{name}/{heading}")),
    }
}

/// The cells of a flag's row: the flag, its default and its meaning.
fn cells(arg: &Arg) -> [String; 3] {
    let help = arg.get_long_help().or(arg.get_help()).expect("a flag has help").to_string();
    let help = help.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|");
    let (meaning, described) = help.split_once(" [default: ").unwrap_or((&help, "]"));
    let mut flag = format!("--{}", arg.get_long().unwrap());
    let (mut default, mut meaning) =
        (described.trim_end_matches(']').to_owned(), meaning.to_owned());
    if arg.get_action().takes_values() {
        flag += &format!(" {}", arg.get_value_names().unwrap()[0]);
        if let [value] = arg.get_default_values() {
            default = format!("`{}`", value.display());
        }
    }
    if arg.is_required_set() {
        default = "Required".into();
    }
    let values = arg.get_possible_values();
    if values.iter().any(|value| value.get_help().is_some()) {
        for value in values {
            meaning += &format!("<br>`{}`", value.get_name());
            meaning.extend(value.get_help().map(|help| format!(": {help}")));
        }
    } else if !values.is_empty() {
        let names: Vec<_> = values.iter().map(PossibleValue::get_name).collect();
        meaning += &format!(": `{}`", names.join("`, `"));
    }
    [format!("`{flag}`"), default, meaning]
}

/// Its cells, and the commands that have the flag.
type Row = ([String; 3], Vec<String>);

/// Commands share a row where they have the same flag with the same default.
fn tables() -> BTreeMap<String, String> {
    let mut tables = BTreeMap::<String, Vec<Row>>::new();
    for command in commands() {
        for arg in command.get_arguments() {
            let Some(table) = table_of(&command, arg) else { continue };
            let (rows, cells) = (tables.entry(table).or_default(), cells(arg));
            let name =
                if arg.is_global_set() { "every command" } else { command.get_name() }.to_owned();
            match rows.iter_mut().find(|row| row.0 == cells) {
                Some(row) if row.1.contains(&name) => {}
                Some(row) => row.1.push(name),
                None => {
                    let twin = rows.iter().rposition(|row| row.0[0] == cells[0]);
                    rows.insert(twin.map_or(rows.len(), |at| at + 1), (cells, vec![name]));
                }
            }
        }
    }
    let own = tables.into_iter().map(|(name, rows)| (name, render(&rows)));
    own.chain([("ignored".into(), vllm_table(false)), ("refused".into(), vllm_table(true))])
        .collect()
}

/// A row for each reason.
fn vllm_table(is_refused: bool) -> String {
    let rules = Vec::from_iter(Rule::all().filter(|rule| rule.harmless.is_some() == is_refused));
    let flag = |rule: &Rule| match rule.limit() {
        Some(limit) => format!("`--{}` (unless {})", rule.name, limit.replace('*', "\\*")),
        None => format!("`--{}`", rule.name),
    };
    let mut table = String::from("| Why | Flags |\n|---|---|\n");
    for group in rules.chunk_by(|a, b| a.reason == b.reason) {
        let flags = Vec::from_iter(group.iter().map(flag)).join(", ");
        table += &format!("| {} | {flags} |\n", group[0].reason);
    }
    table
}

/// The heading names the commands that most rows are for, and any other row names its own.
fn render(rows: &[Row]) -> String {
    let count = |commands: &&Vec<String>| rows.iter().filter(|row| row.1 == **commands).count();
    let usual = rows.iter().map(|row| &row.1).max_by_key(count).expect("a table has a row");
    let mut table =
        format!("| Flag of {} | Default | Meaning |\n|---|---|---|\n", usual.join(", "));
    for ([flag, default, meaning], commands) in rows {
        let own =
            if commands == usual { String::new() } else { format!(" ({})", commands.join(", ")) };
        table += &format!("| {flag}{own} | {default} | {meaning} |\n");
    }
    table
}

#[test]
fn the_manual_has_the_flags_as_they_are() {
    let (mut tables, manual) = (tables(), fs::read_to_string(path(MANUAL)).unwrap());
    let (mut lines, mut want) = (manual.split_inclusive('\n').peekable(), String::new());
    while let Some(line) = lines.next() {
        want += line;
        if let Some(name) = line.strip_prefix(MARK).and_then(|rest| rest.strip_suffix(" -->\n")) {
            want += &tables.remove(name).unwrap_or_else(|| panic!("no flag is under {name}"));
            while lines.next_if(|line| line.starts_with('|')).is_some() {}
        }
    }
    let unplaced: BTreeSet<_> = tables.into_keys().collect();
    assert!(unplaced.is_empty(), "{MANUAL} needs a line `{MARK}NAME -->` for each of {unplaced:?}");
    expect_file(MANUAL, &want);
}
