//! AVX-512, and AVX2 with a pair of registers for each vector.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Lanes, Simd};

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
