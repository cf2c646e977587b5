//! Where the results of `baton bench` go.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use baton_bench::{Counters, HEADINGS, Level, Report, Run};

use super::flags::OutputArgs;
use crate::client::printable;

/// Rows are shown as they are measured, so the columns cannot be fitted to them.
const COLUMN_CHARS_MIN: usize = 6;

impl OutputArgs {
    /// Finds the usual mistakes before anything is measured.
    pub fn check(&self) -> Result<()> {
        ensure!(self.json.is_none() || self.json != self.html, "--json and --html name one file");
        for path in [&self.json, &self.html].into_iter().flatten() {
            let in_folder = Path::new(".").join(path).parent().is_some_and(Path::is_dir);
            ensure!(
                in_folder && !path.is_dir(),
                "{} is no file in an existing folder",
                path.display()
            );
        }
        Ok(())
    }

    pub fn write(&self, report: &Report) -> Result<()> {
        let write = |path: &Path, text| {
            fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        self.json.iter().try_for_each(|path| write(path, report.to_json()))?;
        self.html.iter().try_for_each(|path| write(path, report.to_html()?))
    }
}

pub fn show_head(run: &Run) {
    let seeds: Vec<_> = run.seeds.iter().map(u64::to_string).collect();
    show(&format!("{} over {}, seed {}; times in ms", run.label, run.api, seeds.join(" and ")));
    show_row(HEADINGS.map(str::to_owned));
}

pub fn show_level(level: &Level) {
    show_row(level.cells());
    for (cause, count) in &level.tally.errors {
        show(&format!("{count:>14} failed: {cause}"));
    }
    for line in level.counters.iter().flat_map(Counters::summary) {
        show(&format!("        {line}"));
    }
}

fn show_row(cells: [String; HEADINGS.len()]) {
    let widths = HEADINGS.map(|heading| heading.len().max(COLUMN_CHARS_MIN));
    let cells = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}"));
    show(&cells.collect::<Vec<_>>().join("  "));
}

pub fn show(line: &str) {
    // A reader that has gone, such as `head`, is no reason to lose the files.
    writeln!(io::stdout(), "{}", printable(line)).ok();
}
