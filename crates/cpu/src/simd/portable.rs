//! Plain arrays, which the compiler turns into NEON on aarch64.

use std::array;

use baton_model::minifloat;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{LANES, Lanes, Simd};

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Simd for Portable {
    type Vector = Lanes<f32>;

    /// 24 of NEON's 32 registers.
    const SUMS_MAX: usize = 6;

    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Lanes<f32> {
        [x; LANES]
    }

    #[inline(always)]
    fn load_f32(self, x: &Lanes<f32>) -> Lanes<f32> {
        *x
    }

    #[inline(always)]
    fn load_bf16(self, x: &Lanes<bf16>) -> Lanes<f32> {
        array::from_fn(|lane| f32::from_bits(u32::from(x[lane].to_bits()) << 16))
    }

    #[inline(always)]
    fn load_f16(self, x: &Lanes<f16>) -> Lanes<f32> {
        let mut wide = [0.0; LANES];
        x.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn load_u8(self, x: &Lanes<u8>) -> Lanes<f32> {
        array::from_fn(|lane| x[lane].into())
    }

    #[inline(always)]
    fn load_e4m3(self, x: &Lanes<u8>) -> Lanes<f32> {
        array::from_fn(|lane| minifloat::e4m3(x[lane]))
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: &[i8; 16], x: &Lanes<u8>) -> [Lanes<f32>; 2] {
        [0, 4].map(|shift| array::from_fn(|lane| table[usize::from(x[lane] >> shift & 0xf)].into()))
    }

    #[inline(always)]
    fn round_to_bf16(self, x: Lanes<f32>) -> Lanes<f32> {
        array::from_fn(|lane| bf16::from_f32(x[lane]).to_f32())
    }

    #[inline(always)]
    fn mul_add(self, a: Lanes<f32>, b: Lanes<f32>, c: Lanes<f32>) -> Lanes<f32> {
        array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    #[inline(always)]
    fn lanes(self, x: Lanes<f32>) -> Lanes<f32> {
        x
    }
}
