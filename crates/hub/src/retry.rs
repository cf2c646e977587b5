//! When a request to the hub is sent again.

use std::thread;
use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};

use crate::error::FetchError;

const FAILURES_MAX: u32 = 5;
/// Doubles with each failure.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
/// So that a hub that asks for no wait is not asked in a loop.
const WAIT_MIN: Duration = Duration::from_secs(1);
/// For a hub that limits the rate and does not say for how long.
pub(crate) const WAIT_DEFAULT: Duration = Duration::from_secs(5);
/// For one request in all. The hub counts requests in windows of five minutes.
const WAIT_MAX: Duration = Duration::from_secs(15 * 60);

/// Tries again after a few failures, and for as long as the hub asks within reason.
pub(crate) fn retry<T>(attempt: impl Fn() -> Result<T, FetchError>) -> Result<T, FetchError> {
    let (mut failures, mut waited) = (0, Duration::ZERO);
    loop {
        match attempt() {
            Err(FetchError::Interrupted(problem)) if failures + 1 < FAILURES_MAX => {
                tracing::warn!("trying again: {problem}");
                thread::sleep(FIRST_RETRY_DELAY * (1 << failures));
                failures += 1;
            }
            Err(FetchError::Busy { status, wait }) if wait.max(WAIT_MIN) <= WAIT_MAX - waited => {
                let wait = wait.max(WAIT_MIN);
                tracing::warn!("the hub answered {status}; waiting {wait:.0?} before trying again");
                thread::sleep(wait);
                waited += wait;
            }
            result => return result,
        }
    }
}

/// From `Retry-After`, or else from Hugging Face's `RateLimit: "resolvers";r=0;t=55`.
pub(crate) fn requested_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until =
        |date| Some(httpdate::parse_http_date(date).ok()?.duration_since(now).unwrap_or_default());
    let retry_after = text(RETRY_AFTER.as_str()).and_then(|it| seconds(it).or_else(|| until(it)));
    let reset =
        || text("ratelimit")?.split(';').find_map(|it| seconds(it.trim().strip_prefix("t=")?));
    retry_after.or_else(reset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_in_each_spelling() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
        for (name, value, want) in [
            ("retry-after", "7", Some(7)),
            ("retry-after", "Thu, 01 Jan 1970 00:01:30 GMT", Some(30)),
            ("retry-after", "Thu, 01 Jan 1970 00:00:30 GMT", Some(0)),
            ("retry-after", "soon", None),
            ("ratelimit", "\"resolvers\";r=0;t=55", Some(55)),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(requested_wait(&headers, now), want.map(Duration::from_secs), "{value}");
        }
    }
}
