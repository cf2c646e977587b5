//! A call's deadline. The gRPC library applies it only until the first response is under way.

use std::time::{Duration, Instant};

use tonic::metadata::MetadataMap;

/// A malformed `grpc-timeout` is ignored, as the library ignores it.
pub fn of(metadata: &MetadataMap) -> Option<Instant> {
    Instant::now().checked_add(parse(metadata.get("grpc-timeout")?.to_str().ok()?)?)
}

fn parse(timeout: &str) -> Option<Duration> {
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_unit_is_read_and_nothing_else() {
        let nanos = |timeout| super::parse(timeout).map(|duration| duration.as_nanos());
        let want = [2, 2_000, 2_000_000, 2_000_000_000, 120_000_000_000, 7_200_000_000_000];
        assert_eq!(["2n", "2u", "2m", "2S", "2M", "2H"].map(nanos), want.map(Some));
        assert_eq!(["", "S", "2", "-2S", "2s", "2é", "99999999999H"].map(nanos), [None; 7]);
    }
}
