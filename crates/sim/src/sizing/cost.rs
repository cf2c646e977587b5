//! How long a step of Llama 3 8B takes on an H100, fitted to measured steps.

/// The matrix products of a step: its tokens, and milliseconds. Other sizes are interpolated.
const PRODUCTS: [(f64, f64); 7] = [
    (0.0, 5.14),
    (32.0, 5.36),
    (64.0, 5.6),
    (128.0, 6.15),
    (256.0, 8.45),
    (512.0, 12.45),
    (8192.0, 186.4),
];
/// Reading one position's keys and values, which each row does once.
const READ_MS: f64 = 4.2e-5;
/// Attention between a token and an earlier one.
const PAIR_MS: f64 = 1.0e-6;

/// In milliseconds. Each row is its new tokens, and its sequence's length with them.
pub fn step_ms(rows: impl Iterator<Item = (u32, u32)>) -> f64 {
    let (mut tokens, mut attention) = (0.0, 0.0);
    for (new, len) in rows {
        let (new, len) = (f64::from(new), f64::from(len));
        tokens += new;
        attention += f64::max(len * READ_MS, new * (len - new / 2.0) * PAIR_MS);
    }
    let above = PRODUCTS.partition_point(|&(size, _)| size < tokens).clamp(1, PRODUCTS.len() - 1);
    let ((low, low_ms), (high, high_ms)) = (PRODUCTS[above - 1], PRODUCTS[above]);
    low_ms + (high_ms - low_ms) * (tokens - low) / (high - low) + attention
}

#[cfg(test)]
mod tests {
    #[test]
    #[expect(clippy::approx_constant, reason = "6.28 is a measurement")]
    fn every_measured_step_is_matched_within_2_percent() {
        // Rows, new tokens of each, their length, and the measured milliseconds.
        for (rows, new, len, measured) in [
            (1, 1, 256, 5.16),
            (8, 1, 640, 5.34),
            (32, 1, 1150, 6.91),
            (64, 1, 1000, 8.28),
            (128, 1, 1500, 14.1),
            (256, 1, 190, 10.5),
            (1, 128, 128, 6.28),
            (1, 512, 512, 12.6),
            (8, 1024, 1024, 191.0),
            (1, 8000, 8000, 215.0),
        ] {
            let fitted = super::step_ms(std::iter::repeat_n((new, len), rows));
            assert!((fitted / measured - 1.0).abs() < 0.02, "{fitted} ms for {measured}");
        }
    }
}
