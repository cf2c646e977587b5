//! Numbers as flags take them, with their units.

use std::time::Duration;

/// A count with vLLM's suffixes: `k`, `m` and `g` are powers of 1000, and may follow a fraction.
/// `K`, `M` and `G` are powers of 1024.
pub fn tokens<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    let decimal = [("k", 1000), ("m", 1_000_000), ("g", 1_000_000_000)];
    let binary = [("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30), ("", 1)];
    let count = match text.split_once('.') {
        Some((whole, rest)) => {
            let places = rest.bytes().take_while(u8::is_ascii_digit).count();
            let divisor = 10_u64.checked_pow(places as u32);
            scaled(&format!("{whole}{rest}"), &decimal).zip(divisor).map(|(count, by)| count / by)
        }
        None => scaled(text, &decimal).or(scaled(text, &binary)),
    };
    let count = count.filter(|&count| count > 0);
    let count = count.ok_or("expected a positive whole number, such as 8192, 8K or 25.6k")?;
    count.to_string().parse().map_err(|_| format!("{count} is too large"))
}

/// A whole number of `ms`, `s`, `m`, `h` or `d`. With no unit it counts seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let units =
        [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000), ("", 1000)];
    let millis = scaled(text, &units);
    millis.map(Duration::from_millis).ok_or("expected a time such as 500ms, 30s, 5m or 2h")
}

/// A whole number times the unit that follows it.
pub fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let read = |&(suffix, unit)| text.strip_suffix(suffix)?.parse::<u64>().ok()?.checked_mul(unit);
    units.iter().find_map(read)
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("expected a number above 0 and at most 1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_counts_take_suffixes() {
        for (text, want) in [("8192", 8192), ("8k", 8000), ("8K", 8192), ("1M", 1 << 20)] {
            assert_eq!(tokens::<u32>(text), Ok(want));
        }
        assert_eq!(["25.6k", "1.001k", "0.5m"].map(tokens::<u32>), [25_600, 1001, 500_000].map(Ok));
        for text in ["25.6K", "8.5", "0.0001k", "1.2.3k", ".k"] {
            assert!(tokens::<u32>(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_take_units() {
        for (text, millis) in [("0", 0), ("30", 30_000), ("500ms", 500), ("2m", 120_000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
    }
}
