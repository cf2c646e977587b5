//! The `strftime_now` function of transformers, for a time that is given.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use minijinja::{Error, ErrorKind, Value};

const DAY_SECONDS: u64 = 24 * 60 * 60;

/// Notes how much of the time a template prints, so that its prompt can be made again later.
#[derive(Clone)]
pub(crate) struct Clock {
    /// Since 1970.
    seconds: u64,
    /// The same, or the start of that day while only the date has been printed.
    printed: Arc<Mutex<Option<u64>>>,
}

impl Clock {
    pub fn new(now: SystemTime) -> Self {
        let seconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        Self { seconds, printed: Arc::default() }
    }

    pub fn function(&self) -> Value {
        let clock = self.clone();
        Value::from_function(move |format: &str| clock.print(format))
    }

    /// A time that gives what was printed, if anything was. For a date it is the same all day.
    pub fn printed(&self) -> Option<SystemTime> {
        self.printed.lock().expect("not poisoned").map(time)
    }

    pub fn print(&self, format: &str) -> Result<String, Error> {
        let (text, midnight) =
            (strftime(format, self.seconds)?, self.seconds / DAY_SECONDS * DAY_SECONDS);
        let needed = if strftime(format, midnight)? == text { midnight } else { self.seconds };
        let mut printed = self.printed.lock().expect("not poisoned");
        *printed = printed.max(Some(needed));
        Ok(text)
    }
}

fn time(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

fn strftime(format: &str, seconds: u64) -> Result<String, Error> {
    Timestamp::try_from(time(seconds))
        .and_then(|now| jiff::fmt::strtime::format(format, now))
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
