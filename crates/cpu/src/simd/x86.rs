//! AVX-512, and AVX2 with a pair of registers for each vector.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Lanes, Simd};

/// The biases of the two types' exponents differ by 8.
const E4M3_OVER_F16: f32 = 256.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512f")).map(|_| Self(()))
    }
}

impl Simd for Avx512 {
    type Vector = __m512;

    const SUMS_MAX: usize = 24;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found the feature.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        // SAFETY: `detect` found the feature.
        unsafe { _mm512_set1_ps(x) }
    }

    #[inline(always)]
    fn load_f32(self, x: &Lanes<f32>) -> __m512 {
        cast(*x)
    }

    #[inline(always)]
    fn load_bf16(self, x: &Lanes<bf16>) -> __m512 {
        // SAFETY: `detect` found the feature.
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*x)))) }
    }

    #[inline(always)]
    fn load_f16(self, x: &Lanes<f16>) -> __m512 {
        // SAFETY: `detect` found the feature.
        unsafe { _mm512_cvtph_ps(cast(*x)) }
    }

    #[inline(always)]
    fn load_u8(self, x: &Lanes<u8>) -> __m512 {
        // SAFETY: `detect` found the feature.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(cast(*x))) }
    }

    #[inline(always)]
    fn load_e4m3(self, x: &Lanes<u8>) -> __m512 {
        let small = self.load_f16(&Avx2(()).e4m3_as_f16(x));
        // SAFETY: `detect` found the feature.
        unsafe { _mm512_mul_ps(small, self.splat(E4M3_OVER_F16)) }
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: &[i8; 16], x: &Lanes<u8>) -> [__m512; 2] {
        // SAFETY: `detect` found the feature.
        unsafe {
            let table = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*table)));
            let low = _mm512_cvtepu8_epi32(cast(*x));
            let high = _mm512_srli_epi32::<4>(low);
            [_mm512_permutexvar_ps(low, table), _mm512_permutexvar_ps(high, table)]
        }
    }

    #[inline(always)]
    fn round_to_bf16(self, x: __m512) -> __m512 {
        let bits: __m512i = cast(x);
        // SAFETY: `detect` found the feature.
        unsafe {
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let sum = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
            cast(_mm512_and_si512(sum, _mm512_set1_epi32(!0xffff)))
        }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `detect` found the feature.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn lanes(self, x: __m512) -> Lanes<f32> {
        cast(x)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        Avx2(()).prefetch(address);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }

    /// Moves each field to its place in an f16, whose value is smaller by [`E4M3_OVER_F16`].
    #[inline(always)]
    fn e4m3_as_f16(self, x: &Lanes<u8>) -> Lanes<f16> {
        // SAFETY: `detect` found the features.
        unsafe {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*x)));
            // Extending the sign also set the exponent's highest bit.
            cast(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000)))
        }
    }

    /// Widens the sixteen signed bytes that each half of `x` holds. It stays within the halves,
    /// since moves across them are slow on AMD's processors.
    #[inline(always)]
    fn widen_i8(self, x: __m256i) -> [__m256; 2] {
        // SAFETY: `detect` found the features.
        unsafe {
            // Each lane's top byte selects the byte to go there.
            let low = _mm256_slli_epi32::<24>(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let high = _mm256_add_epi32(low, _mm256_set1_epi32(8 << 24));
            [
                _mm256_cvtepi32_ps(_mm256_srai_epi32::<24>(_mm256_shuffle_epi8(x, low))),
                _mm256_cvtepi32_ps(_mm256_srai_epi32::<24>(_mm256_shuffle_epi8(x, high))),
            ]
        }
    }

    #[inline(always)]
    fn round_half_to_bf16(self, x: __m256) -> __m256 {
        let bits: __m256i = cast(x);
        // SAFETY: `detect` found the features.
        unsafe {
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
            cast(_mm256_and_si256(sum, _mm256_set1_epi32(!0xffff)))
        }
    }
}

impl Simd for Avx2 {
    type Vector = [__m256; 2];

    /// 12 of the 16 registers.
    const SUMS_MAX: usize = 6;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> [__m256; 2] {
        // SAFETY: `detect` found the features.
        [unsafe { _mm256_set1_ps(x) }; 2]
    }

    #[inline(always)]
    fn load_f32(self, x: &Lanes<f32>) -> [__m256; 2] {
        cast(*x)
    }

    #[inline(always)]
    fn load_bf16(self, x: &Lanes<bf16>) -> [__m256; 2] {
        let [low, high]: [__m128i; 2] = cast(*x);
        // SAFETY: `detect` found the features.
        unsafe {
            [
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low))),
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high))),
            ]
        }
    }

    #[inline(always)]
    fn load_f16(self, x: &Lanes<f16>) -> [__m256; 2] {
        let [low, high]: [__m128i; 2] = cast(*x);
        // SAFETY: `detect` found the features.
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn load_u8(self, x: &Lanes<u8>) -> [__m256; 2] {
        let [low, high]: [i64; 2] = cast(*x);
        // SAFETY: `detect` found the features.
        unsafe {
            [
                _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(low))),
                _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(high))),
            ]
        }
    }

    #[inline(always)]
    fn load_e4m3(self, x: &Lanes<u8>) -> [__m256; 2] {
        let ([low, high], [factor, _]) =
            (self.load_f16(&self.e4m3_as_f16(x)), self.splat(E4M3_OVER_F16));
        // SAFETY: `detect` found the features.
        unsafe { [_mm256_mul_ps(low, factor), _mm256_mul_ps(high, factor)] }
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: &[i8; 16], x: &Lanes<u8>) -> [[__m256; 2]; 2] {
        // SAFETY: `detect` found the features.
        unsafe {
            let table = _mm256_broadcastsi128_si256(cast(*table));
            let (bytes, mask) = (_mm256_broadcastsi128_si256(cast(*x)), _mm256_set1_epi8(0xf));
            let low = _mm256_and_si256(bytes, mask);
            let high = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), mask);
            [
                self.widen_i8(_mm256_shuffle_epi8(table, low)),
                self.widen_i8(_mm256_shuffle_epi8(table, high)),
            ]
        }
    }

    #[inline(always)]
    fn round_to_bf16(self, x: [__m256; 2]) -> [__m256; 2] {
        [self.round_half_to_bf16(x[0]), self.round_half_to_bf16(x[1])]
    }

    #[inline(always)]
    fn mul_add(self, a: [__m256; 2], b: [__m256; 2], c: [__m256; 2]) -> [__m256; 2] {
        // SAFETY: `detect` found the features.
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn lanes(self, x: [__m256; 2]) -> Lanes<f32> {
        cast(x)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every x86-64 processor has the instruction, and it faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
