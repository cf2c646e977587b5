//! Element-wise arithmetic and reductions, to be inlined into [`Isa::vectorize`].
//!
//! Each is spelled out in exactly rounded operations and a fixed order, and calls no system
//! library, so it gives the same bits however it is vectorized.
//!
//! [`Isa::vectorize`]: crate::Isa::vectorize

use baton_model::Activation;

use crate::simd::{LANES, Lanes};

/// Beyond these the result is not a normal float32.
const EXP_MIN: f32 = -87.0;
const EXP_MAX: f32 = 88.0;

/// `e^x` within two units in the last place; zero below `EXP_MIN`, and capped at `EXP_MAX`.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding it rounds to a whole number and leaves that in the low bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;
    /// What float32 loses of ln 2.
    const LN_2_REST: f32 = -1.904_654_3e-9;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let capped = if x > EXP_MAX { EXP_MAX } else { x };
    let shifted = capped.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let doublings = shifted - ROUNDER;
    let rest = doublings.mul_add(-LN_2_REST, doublings.mul_add(-std::f32::consts::LN_2, capped));
    let mut series = 1.0f32 / 5040.0;
    for coefficient in TAYLOR {
        series = series.mul_add(rest, coefficient);
    }
    let power = f32::from_bits((shifted.to_bits() << 23).wrapping_add(1.0f32.to_bits()));
    if x < EXP_MIN { 0.0 } else { series * power }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `ln(1 + e^x)`.
#[inline(always)]
pub(crate) fn softplus(x: f32) -> f32 {
    // `ln(1 + y)` is `2 * atanh(y / (2 + y))`, whose series converges quickly for `y` up to 1.
    let small = exp(-x.abs());
    let ratio = small / (2.0 + small);
    let mut series = 0.0f32;
    for odd in [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series.mul_add(ratio * ratio, 2.0 / odd);
    }
    series.mul_add(ratio, x.max(0.0))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// `x` times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6];
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / z.mul_add(0.327_591_1, 1.0);
    let mut series = 0.0f32;
    for coefficient in SERIES {
        series = (series + coefficient) * t;
    }
    let tail = 0.5 * series * exp(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// `x / 2 * (1 + tanh(u))`, which is `x * sigmoid(2 * u)`.
#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    /// `2 * sqrt(2 / pi)`.
    const SLOPE: f32 = 1.595_769_2;
    x / (1.0 + exp(-SLOPE * (x + 0.044_715 * x * x * x)))
}

/// As [`Activation::ClampedSwiglu`] describes it. NaN stays NaN.
#[inline(always)]
fn clamped_swiglu(gate: f32, up: f32, limit: f32) -> f32 {
    /// It makes the sigmoid approximate GELU.
    const SLOPE: f32 = 1.702;
    let gate = if gate > limit { limit } else { gate };
    gate / (1.0 + exp(-SLOPE * gate)) * (up.clamp(-limit, limit) + 1.0)
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let decay = exp(-2.0 * x.abs());
    ((1.0 - decay) / (1.0 + decay)).copysign(x)
}

/// Replaces each of `gates` with what the activation makes of it and its entry of `inputs`.
#[inline(always)]
pub(crate) fn gate(activation: Activation, gates: &mut [f32], inputs: &[f32]) {
    let pairs = gates.iter_mut().zip(inputs);
    match activation {
        Activation::Silu => {
            for (gate, input) in pairs {
                *gate = silu(*gate) * input;
            }
        }
        Activation::Gelu => {
            for (gate, input) in pairs {
                *gate = gelu(*gate) * input;
            }
        }
        Activation::GeluTanh => {
            for (gate, input) in pairs {
                *gate = gelu_tanh(*gate) * input;
            }
        }
        Activation::ClampedSwiglu { limit } => {
            for (gate, &input) in pairs {
                *gate = clamped_swiglu(*gate, input, limit);
            }
        }
        Activation::SquaredRelu => {
            for (gate, input) in pairs {
                *gate = if *gate < 0.0 { 0.0 } else { *gate * *gate } * input;
            }
        }
    }
}

/// Folds value `i` into lane `i % LANES`.
#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> Lanes<f32> {
    let mut lanes = [start; LANES];
    let (chunks, rest) = values.as_chunks::<LANES>();
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], chunk[lane]);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, value);
    }
    lanes
}

/// Of two slices of one length. Product `i` is added in lane `i % LANES`.
#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; LANES];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    for (lane, (a, b)) in lanes.iter_mut().zip(a_rest.iter().zip(b_rest)) {
        *lane += a * b;
    }
    sum(
        &lanes,
        #[inline(always)]
        |x| x,
    )
}

/// The sum of `term` over `values`. Zero terms after them, or a multiple of `LANES` of them
/// before, do not change its bits.
#[inline(always)]
pub(crate) fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let lanes = fold_lanes(
        values,
        0.0,
        #[inline(always)]
        |sum, x| sum + term(x),
    );
    lanes.iter().sum()
}

/// The largest value that is not NaN.
#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    fold_lanes(values, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger)
}

#[inline(always)]
pub(crate) fn rms_norm(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let scale = 1.0 / (sum(values, |x| x * x) / values.len() as f32 + epsilon).sqrt();
    for (value, weight) in values.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

/// Turns as much of one head as a row of the RoPE table covers.
#[inline(always)]
pub(crate) fn rotate(head: &mut [f32], angles: &[f32]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    let (first, second) = head.split_at_mut(cos.len());
    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for step in -87_000..=88_000 {
            let x = step as f32 / 1000.0;
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
    }

    #[test]
    fn softplus_is_accurate_even_where_it_is_tiny() {
        for step in -8000..=10_000 {
            let x = step as f32 / 100.0;
            let error = (f64::from(softplus(x)) / f64::from(x).exp().ln_1p() - 1.0).abs();
            assert!(error < 4.0 * f64::from(f32::EPSILON), "softplus({x}) is off by {error}");
        }
    }

    #[test]
    fn extremes_stay_finite() {
        assert_eq!([f32::NEG_INFINITY, f32::MIN, -88.0, 0.0].map(exp), [0.0, 0.0, 0.0, 1.0]);
        assert_eq!(silu(1e4), 1e4);
        assert!(silu(-1e4).abs() < 1e-30);
        assert_eq!([1e30, 1e4].map(gelu_tanh), [1e30, 1e4]);
        assert!(gelu_tanh(-1e4).abs() < 1e-30);
        assert_eq!([f32::NEG_INFINITY, 0.0, 1e30].map(tanh), [-1.0, 0.0, 1.0]);
    }

    #[test]
    fn the_limit_caps_a_gate_from_above_and_its_input_from_both_sides() {
        let mut gates = [1.0, 9.0, 9.0, -3.0];
        gate(Activation::ClampedSwiglu { limit: 2.0 }, &mut gates, &[0.5, 9.0, -9.0, 1.0]);
        let gelu = |x: f32| x / (1.0 + (-1.702 * x).exp());
        let want = [gelu(1.0) * 1.5, gelu(2.0) * 3.0, -gelu(2.0), gelu(-3.0) * 2.0];
        assert!(gates.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-6), "{gates:?}");
    }

    #[test]
    fn the_exact_gelu_follows_the_normal_distribution() {
        for (x, below) in [(0.0, 0.5), (0.5, 0.691_462_46), (1.0, 0.841_344_7), (3.0, 0.998_650_1)]
        {
            assert!((gelu(x) - x * below).abs() < 1e-6, "gelu({x})");
            assert!((gelu(-x) + x * (1.0 - below)).abs() < 1e-6, "gelu(-{x})");
        }
        assert_eq!([-1e30, 1e30].map(gelu), [0.0, 1e30]);
    }

    #[test]
    fn tanh_and_gelu_are_accurate() {
        for step in -12_000..=12_000 {
            let x = step as f32 / 1000.0;
            let wide = f64::from(x);
            assert!((f64::from(tanh(x)) - wide.tanh()).abs() < 2e-7, "tanh({x})");
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (wide + 0.044715 * wide.powi(3));
            let want = wide / 2.0 * (1.0 + inner.tanh());
            assert!((f64::from(gelu_tanh(x)) - want).abs() < 1e-6, "gelu({x})");
        }
    }
}
