//! The values of floats of eight bits and fewer. None of these functions branches or reads a table,
//! so loops over them vectorize.

/// FP8. It has no infinities, and its largest magnitude stands for NaN.
#[inline(always)]
pub fn e4m3(bits: u8) -> f32 {
    if bits & 0x7f == 0x7f { f32::NAN } else { signed::<4, 3>(bits.into()) }
}

/// FP4, from the low four bits.
#[inline(always)]
pub fn e2m1(bits: u8) -> f32 {
    signed::<2, 1>(bits.into())
}

/// A power of two. The lowest, 2^-127, is taken for zero, and the code for NaN for infinity.
#[inline(always)]
pub fn e8m0(bits: u8) -> f32 {
    f32::from_bits(u32::from(bits) << 23)
}

#[inline(always)]
fn signed<const EXPONENT_BITS: u32, const MANTISSA_BITS: u32>(bits: u32) -> f32 {
    let (width, bias) = (EXPONENT_BITS + MANTISSA_BITS, (1 << (EXPONENT_BITS - 1)) - 1);
    let magnitude = bits & ((1 << width) - 1);
    let normal = (magnitude << (23 - MANTISSA_BITS)) + ((127 - bias) << 23);
    let subnormal = magnitude as f32 / (1 << (bias - 1 + MANTISSA_BITS)) as f32;
    let value = if magnitude < 1 << MANTISSA_BITS { subnormal.to_bits() } else { normal };
    f32::from_bits(value | (bits >> width << 31))
}

#[cfg(test)]
mod tests {
    use std::array;

    use float8::F8E4M3;

    use super::*;

    #[test]
    fn every_code_has_its_value() {
        for bits in 0..=u8::MAX {
            let (got, want) = (e4m3(bits), F8E4M3::from_bits(bits).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits}");
        }
        let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        assert_eq!(array::from_fn(|bits| e2m1(bits as u8)), magnitudes);
        assert_eq!(array::from_fn(|bits| -e2m1(8 + bits as u8)), magnitudes);
        assert_eq!([0, 125, 127, 130].map(e8m0), [0.0, 0.25, 1.0, 8.0]);
    }
}
