// Types, bf16 conversion and dependent launch, for every kernel. NVRTC has no standard headers.
// Kernels are compiled with --fmad=false: a product and a sum fuse only where fmaf says so, so the
// same expression has the same bits in every kernel.
#pragma once

typedef unsigned short bf16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
// Marks a struct that the host also uses. crates/cuda/build.rs declares it in Rust.
#define SHARED
#define INFINITY __int_as_float(0x7f800000)

// A pointer that may be null.
template <typename T>
using Optional = T*;

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

// What one thread moves in a 16-byte access of bf16 data.
struct Eight {
    float v[8];
};

DEVICE Eight widen(uint4 w) {
    return {{low_half(w.x), high_half(w.x), low_half(w.y), high_half(w.y), low_half(w.z),
             high_half(w.z), low_half(w.w), high_half(w.w)}};
}

DEVICE uint4 narrow(const Eight& e) {
    return {pack(e.v[0], e.v[1]), pack(e.v[2], e.v[3]), pack(e.v[4], e.v[5]), pack(e.v[6], e.v[7])};
}

DEVICE Eight load8(const bf16* from) { return widen(*(const uint4*)from); }
DEVICE void store8(bf16* to, const Eight& e) { *(uint4*)to = narrow(e); }

DEVICE Eight load8(const float* from) {
    float4 a = *(const float4*)from, b = *(const float4*)(from + 4);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void add(Eight& to, const Eight& e) {
    UNROLL for (int i = 0; i < 8; i++) to.v[i] += e.v[i];
}

DEVICE Eight times(Eight e, float factor) {
    UNROLL for (int i = 0; i < 8; i++) e.v[i] *= factor;
    return e;
}

DEVICE float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Sums over aligned groups of LANES lanes; every lane of a group gets the same bits.
template <int LANES>
DEVICE float sum_lanes(float x) {
    UNROLL for (int gap = 1; gap < LANES; gap *= 2) x += __shfl_xor_sync(ALL_LANES, x, gap);
    return x;
}

// Floats as integers in the same order.
DEVICE u32 ordered(float x) {
    u32 bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// d [16, 8] += a [16, 16] * b [16, 8], over a warp.
DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// __syncthreads for a block's first `threads`, which are whole warps.
DEVICE void sync_first(u32 threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// Dependent launch lets a kernel start before the one ahead of it has ended. Until it has called
// wait_for_inputs it may write no global memory, and read only weights, what the kernels that begin
// the step wrote, and what earlier steps wrote. At least one thread must call it, or the kernel after this one would
// not be ordered behind the kernel before. Inputs are never __restrict__, which would let the
// compiler move their loads above the wait.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
