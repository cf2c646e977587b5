//! The instruction sets, and the one product kernel that every layer is built on.
//!
//! A lane is an output, and each output is one chain of fused multiply-adds in the order of its
//! inputs. So its bits depend neither on the instruction set nor on the rows computed beside it.

mod portable;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::Pod;
use half::{bf16, f16};

pub(crate) use self::tile::{Rows, Segment, Sums};

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes<T> = [T; LANES];

/// An instruction set that this processor has. All of them give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    Portable,
}

impl Isa {
    /// Fastest first; the last is the portable one.
    pub fn available() -> impl Iterator<Item = Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Kind::Avx2),
            Some(Kind::Portable),
        ];
        kinds.into_iter().flatten().map(Self)
    }

    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self(Kind::Portable))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            Kind::Portable => "portable",
        }
    }

    /// Runs `work` compiled for this instruction set. Only code that is inlined into it gains, so
    /// the closure and whatever it calls in a loop are marked `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => simd.vectorize(work),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => simd.vectorize(work),
            Kind::Portable => work(),
        }
    }

    /// Runs a kernel that is written against [`Simd`].
    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => kernel.run(simd),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => kernel.run(simd),
            Kind::Portable => kernel.run(portable::Portable),
        }
    }

    /// Multiplies `sums.len()` rows of `x` by two panels, whose inputs are those of `segments`
    /// laid end to end.
    pub(crate) fn product<'a, W: Element>(
        self,
        x: Rows,
        segments: impl Iterator<Item = Segment<'a, W>> + Clone,
        sums: &mut [Sums],
    ) {
        sums.fill(Sums::default());
        self.add_product(x, segments, sums);
    }

    /// The same, but each output's chain goes on from what `sums` holds. So a product has the same
    /// bits whether its inputs are taken at once or in runs.
    pub(crate) fn add_product<'a, W: Element>(
        self,
        x: Rows,
        segments: impl Iterator<Item = Segment<'a, W>> + Clone,
        sums: &mut [Sums],
    ) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => tile::product(simd, x, segments, sums),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => tile::product(simd, x, segments, sums),
            Kind::Portable => tile::product(portable::Portable, x, segments, sums),
        }
    }
}

/// Work for any instruction set. It stands in for a closure, which cannot be generic.
pub(crate) trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

/// Sixteen float32 lanes. A value of the implementing type proves that the processor has them.
pub(crate) trait Simd: Copy {
    type Vector: Copy;

    /// The vectors of sums that fit in registers beside the operands.
    const SUMS_MAX: usize;

    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, x: f32) -> Self::Vector;
    fn load_f32(self, x: &Lanes<f32>) -> Self::Vector;
    fn load_bf16(self, x: &Lanes<bf16>) -> Self::Vector;
    fn load_f16(self, x: &Lanes<f16>) -> Self::Vector;
    fn load_u8(self, x: &Lanes<u8>) -> Self::Vector;
    /// The code for NaN gives an unspecified value.
    fn load_e4m3(self, x: &Lanes<u8>) -> Self::Vector;
    /// The entries of `table` that the low halves of the bytes select, and then the high halves.
    fn look_up_nibbles(self, table: &[i8; 16], x: &Lanes<u8>) -> [Self::Vector; 2];
    /// To the nearest, and to even among equals.
    fn round_to_bf16(self, x: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn lanes(self, x: Self::Vector) -> Lanes<f32>;
    /// Hints that `address`, which need not be valid, will be read soon.
    fn prefetch(self, _address: *const u8) {}
}

/// A type that weights or KV are stored in.
pub(crate) trait Element: Pod + Send + Sync {
    fn widen<S: Simd>(simd: S, x: &Lanes<Self>) -> S::Vector;
    fn narrow(x: f32) -> Self;
}

macro_rules! element {
    ($type:ty, $load:ident, $narrow:expr) => {
        impl Element for $type {
            #[inline(always)]
            fn widen<S: Simd>(simd: S, x: &Lanes<Self>) -> S::Vector {
                simd.$load(x)
            }

            #[inline(always)]
            fn narrow(x: f32) -> Self {
                $narrow(x)
            }
        }
    };
}

element!(f32, load_f32, std::convert::identity);
element!(bf16, load_bf16, bf16::from_f32);
element!(f16, load_f16, f16::from_f32);
