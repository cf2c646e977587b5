//! Ends an answer at a stop string, without ever letting a part of one out.

/// Stop strings in one request.
pub const STOP_STRINGS_MAX: usize = 64;
/// Length of one stop string, and so of the text that can be held back.
pub const STOP_STRING_BYTES_MAX: usize = 1024;

/// Why a request's stop strings are refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum StopError {
    #[error("a stop string is empty and would end every answer at once; remove it")]
    Empty,
    #[error("there are {0} stop strings but the limit is {STOP_STRINGS_MAX}")]
    TooMany(usize),
    #[error("a stop string has {0} bytes but the limit is {STOP_STRING_BYTES_MAX}")]
    TooLong(usize),
}

/// Passes an answer's text through, holding back an ending that may grow into a stop string.
///
/// The stop string that is complete first wins, and the longest of those that end together, so the
/// result does not depend on how the text is split.
#[derive(Debug)]
pub struct StopStrings {
    stops: Vec<String>,
    include_stop: bool,
    held: String,
}

impl StopStrings {
    /// With `include_stop`, the text ends after the stop string instead of before it.
    pub fn new(stops: &[String], include_stop: bool) -> Result<Self, StopError> {
        if stops.len() > STOP_STRINGS_MAX {
            return Err(StopError::TooMany(stops.len()));
        }
        for stop in stops {
            match stop.len() {
                0 => return Err(StopError::Empty),
                1..=STOP_STRING_BYTES_MAX => {}
                bytes => return Err(StopError::TooLong(bytes)),
            }
        }
        Ok(Self { stops: stops.to_vec(), include_stop, held: String::new() })
    }

    /// Takes the text of one token and appends to `out` what can be released. Returns the stop
    /// string if one is now complete, which ends the answer.
    pub fn push(&mut self, text: &str, out: &mut String) -> Option<&str> {
        if self.stops.is_empty() {
            out.push_str(text);
            return None;
        }
        self.held.push_str(text);
        let found = self.stops.iter().filter_map(|stop| Some((self.held.find(stop)?, stop)));
        if let Some((start, stop)) = found.min_by_key(|&(start, stop)| (start + stop.len(), start))
        {
            let end = if self.include_stop { start + stop.len() } else { start };
            out.push_str(&self.held[..end]);
            self.held.clear();
            return Some(stop);
        }
        let released = self.start_of_possible_stop();
        out.push_str(self.held.drain(..released).as_str());
        None
    }

    /// Releases the held text, when the answer ends for another reason.
    pub fn finish(&mut self, out: &mut String) {
        out.push_str(self.held.drain(..).as_str());
    }

    fn start_of_possible_stop(&self) -> usize {
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        starts
            .find(|&start| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..])))
            .unwrap_or(self.held.len())
    }
}
