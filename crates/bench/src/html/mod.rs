//! A report as one page that has no script and loads nothing.

mod plot;

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use serde_json::{Value, json};

use self::plot::{Plot, Series};
use crate::{HEADINGS, Level, Load, Report, Run, Tally, Timings, Workload};

/// Told apart with any kind of colour vision.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

impl Report {
    pub fn to_html(&self) -> Result<String> {
        let mut environment = Environment::new();
        environment.set_auto_escape_callback(|_| AutoEscape::Html);
        environment.add_template("report", include_str!("report.html"))?;
        let load = match self.levels().next().map(|level| level.load) {
            Some(Load::Rate(_)) => "requests offered per second",
            _ => "clients",
        };
        let plots = [
            self.latency_plot("Time to first token, ms", |tally| &tally.ttft),
            self.latency_plot("Time per output token, ms", |tally| &tally.tpot),
            self.latency_plot("Whole request, ms", |tally| &tally.latency),
            self.latency_plot("Gap between chunks, ms", |tally| &tally.gap),
            Plot::new(
                "Goodput, requests per second",
                self.series(false, |level| Some(level.rates().goodput)),
            ),
            Plot::new(
                "Tokens per second",
                self.series(false, |level| Some(level.tokens_per_second())),
            ),
        ];
        let runs: Vec<_> = self.coloured().map(|(run, colour)| section(run, colour)).collect();
        let page = json!({"load": load, "plots": plots, "headings": HEADINGS, "runs": runs});
        Ok(environment.get_template("report")?.render(Serde(page))?)
    }

    fn coloured(&self) -> impl Iterator<Item = (&Run, &'static str)> {
        self.runs.iter().zip(COLOURS.into_iter().cycle())
    }

    fn latency_plot(&self, title: &'static str, timings: fn(&Tally) -> &Timings) -> Plot {
        let series = |dashed, percent| {
            self.series(dashed, |level| timings(&level.tally).percentile(percent))
        };
        Plot::new(title, series(false, 50.0).into_iter().chain(series(true, 99.0)).collect())
    }

    fn series(&self, dashed: bool, value: impl Fn(&Level) -> Option<f64>) -> Vec<Series> {
        let point = |level: &Level| Some([level.load.amount(), value(level)?]);
        let series = |(run, colour): (&Run, _)| Series {
            colour,
            dashed,
            points: run.levels.iter().filter_map(point).collect(),
        };
        self.coloured().map(series).collect()
    }
}

fn section(run: &Run, colour: &str) -> Value {
    let errors = run.levels.iter().flat_map(|level| {
        let load = level.load.to_string();
        level.tally.errors.iter().map(move |(cause, count)| json!([load, count, cause]))
    });
    json!({
        "label": run.label,
        "colour": colour,
        "facts": facts(run),
        "rows": run.levels.iter().map(Level::cells).collect::<Vec<_>>(),
        "errors": errors.collect::<Vec<_>>(),
    })
}

fn facts(run: &Run) -> Vec<(&'static str, String)> {
    let Workload { prompt_tokens, output_tokens, turns, turn_tokens, think_millis, .. } =
        run.workload;
    let Workload { format, prefixes, prefix_tokens, temperature, n, logprobs, .. } = run.workload;
    let limits = [
        ("first token", run.goal.ttft_millis),
        ("each later token", run.goal.tpot_millis),
        ("whole request", run.goal.latency_millis),
    ];
    let limits =
        limits.iter().filter_map(|&(what, limit)| Some(format!("{what} within {} ms", limit?)));
    let limits: Vec<_> = limits.collect();
    let seeds: Vec<_> = run.seeds.iter().map(u64::to_string).collect();
    let keeper = if run.workload.sessions { "server" } else { "client" };
    let bound = if run.workload.ignore_eos { "" } else { "at most " };
    let facts = [
        Some(("Model", format!("{} over {}", run.model, run.api))),
        Some(match &run.workload.prompts {
            Some(prompts) => ("Prompts", format!("those of {}", prompts.source)),
            None => {
                ("Prompt", format!("{prompt_tokens} tokens, sent as {format:?}").to_lowercase())
            }
        }),
        (prefix_tokens > 0)
            .then(|| ("Prefix", format!("one of {prefixes}, of {prefix_tokens} tokens"))),
        run.workload.image.map(|size| ("Image", format!("{size} pixels"))),
        Some(match run.workload.embed {
            Some(count) => ("Embeddings", format!("{count} prompts in each request")),
            None => {
                ("Answer", format!("{bound}{output_tokens} tokens at temperature {temperature}"))
            }
        }),
        n.map(|n| ("Answers", format!("{n} to each request"))),
        logprobs.map(|count| ("Log-probabilities", format!("of each token, and the top {count}"))),
        (turns > 1).then(|| {
            let later = format!("each later one adds {turn_tokens} tokens after {think_millis} ms");
            ("Turns", format!("{turns}; {later}; the {keeper} keeps the history"))
        }),
        Some(("Goal", if limits.is_empty() { "completion".into() } else { limits.join(", ") })),
        Some(("Seeds", seeds.join(", "))),
    ];
    facts.into_iter().flatten().collect()
}
