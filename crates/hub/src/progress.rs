//! How far a download has come: a bar on a terminal, and otherwise lines in the log.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};

/// Smaller files arrive too quickly to be worth a word.
const BYTES_MIN: u64 = 8 << 20;
const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Of one attempt. The bar is cleared when this is dropped.
pub(crate) struct Progress<'a> {
    name: &'a str,
    size: u64,
    bar: ProgressBar,
    /// When the last line was logged, and the bytes that had arrived by then.
    logged: (Instant, u64),
}

impl<'a> Progress<'a> {
    /// `have` bytes are there from an earlier attempt.
    pub fn start(name: &'a str, size: u64, have: u64) -> Self {
        let bar = if size < BYTES_MIN {
            ProgressBar::hidden()
        } else {
            tracing::info!("downloading {name}: {}% of {}", percent(have, size), HumanBytes(size));
            let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
            ProgressBar::new(size).with_style(style).with_message(name.to_owned())
        };
        bar.set_position(have);
        bar.reset_eta();
        Self { name, size, bar, logged: (Instant::now(), have) }
    }

    pub fn advance_to(&mut self, have: u64) {
        self.bar.set_position(have);
        if self.bar.is_hidden()
            && let Some(line) = self.line(have, Instant::now())
        {
            tracing::info!("{line}");
        }
    }

    /// The next line for the log, if one is due.
    fn line(&mut self, have: u64, now: Instant) -> Option<String> {
        let (Self { name, size, .. }, (then, had)) = (&*self, self.logged);
        let line = if have >= *size {
            (*size >= BYTES_MIN).then(|| format!("downloading {name}: 100%; checking it"))?
        } else if now - then >= LOG_INTERVAL {
            let rate = ((have - had) as f64 / (now - then).as_secs_f64()).max(1.0) as u64;
            let left = HumanDuration(Duration::from_secs((size - have) / rate));
            let (percent, size, rate) = (percent(have, *size), HumanBytes(*size), HumanBytes(rate));
            format!("downloading {name}: {percent}% of {size} at {rate}/s, about {left} left")
        } else {
            return None;
        };
        self.logged = (now, have);
        Some(line)
    }
}

fn percent(have: u64, size: u64) -> u64 {
    (100.0 * have as f64 / size as f64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_gets_a_line_every_few_seconds_and_one_at_the_end() {
        let mut progress = Progress::start("a", 1000 << 20, 100 << 20);
        let began = progress.logged.0;
        for (seconds, mebibytes, want) in [
            (4, 180, None),
            (5, 200, Some("20% of 1000.00 MiB at 20.00 MiB/s, about 40 seconds left")),
            (9, 600, None),
            (10, 700, Some("70% of 1000.00 MiB at 100.00 MiB/s, about 3 seconds left")),
            (11, 1000, Some("100%; checking it")),
        ] {
            let line = progress.line(mebibytes << 20, began + Duration::from_secs(seconds));
            assert_eq!(line, want.map(|want| format!("downloading a: {want}")));
        }
    }
}
