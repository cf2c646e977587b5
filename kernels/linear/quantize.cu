// quantize: turns a matmul's input from bf16 into scaled rows of FP8.
// Shapes: a block a row; from [rows, width] bf16; to as in fp8.cuh.
// Needs:  width % 16 == 0; a row of shared memory.
// Bound:  memory, 3 * rows * width bytes; latency for small batches.
// Check:  FP8 matmuls against float64 ones of the unquantized operands.
#include "common/fp8.cuh"

struct Args {
    const uint4* from;
    void* to;
    int width;
};

KERNEL void __launch_bounds__(1024) quantize(Args a) {
    extern __shared__ uint4 row[];
    start_next_kernel();
    wait_for_inputs();
    const uint4* from = a.from + (u64)blockIdx.x * (a.width / 8);
    float top = 0;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < a.width / 8; i += blockDim.x) {
        top = largest(widen(row[i] = from[i]), top);
    }
    ScaledRow to(a.to, blockIdx.x, a.width, top);
    for (int i = threadIdx.x; i < a.width / 8; i += blockDim.x) to.store(8 * i, widen(row[i]));
}
