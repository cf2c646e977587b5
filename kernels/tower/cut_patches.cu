// cut_patches: lays out the pixels of each patch as a row for the embedding, with any layer norm.
// Shapes: a block a patch; rgb [height, width, 3] bytes; out [patches, stride] bf16, with zeros past `inputs`.
// Layout: a row is [channel, frame, y, x], or without frames [y, x, channel].
// Bound:  arithmetic on indices; once for each tile.
// Check:  the reference checks of the models that take images.
#include "common/norm.cuh"
#include "tower/patches.cuh"

constexpr int THREADS = 128;

struct Args {
    const char* rgb;
    Optional<const float> gain, bias;
    bf16* out;
    PatchGrid grid;
    int width, side, frames, inputs, stride;
    float scales[3], offsets[3];
    float epsilon;
};

KERNEL void __launch_bounds__(THREADS) cut_patches(const __grid_constant__ Args a) {
    __shared__ float warp_sums[2][THREADS / 32];
    u64 corner = ((u64)a.grid.row(blockIdx.x) * a.width + a.grid.column(blockIdx.x)) * a.side;
    auto value = [&](int at) {
        int area = a.side * a.side;
        int channel = a.frames ? at / (a.frames * area) : at % 3, pixel = a.frames ? at % area : at / 3;
        unsigned char byte = a.rgb[(corner + pixel / a.side * a.width + pixel % a.side) * 3 + channel];
        return fmaf(byte, a.scales[channel], a.offsets[channel]);
    };

    float mean = 0, squares = 0;
    if (a.gain) {
        for (int at = threadIdx.x; at < a.inputs; at += THREADS) mean += value(at);
        mean = sum_block<THREADS>(mean, warp_sums[0]) / a.inputs;
        for (int at = threadIdx.x; at < a.inputs; at += THREADS) squares += (value(at) - mean) * (value(at) - mean);
        squares = sum_block<THREADS>(squares, warp_sums[1]) / a.inputs;
    }
    float inverse = rsqrtf(squares + a.epsilon);
    auto input = [&](int at) {
        if (at >= a.inputs) return 0.0f;
        return a.gain ? fmaf((value(at) - mean) * inverse, a.gain[at], a.bias[at]) : value(at);
    };
    u32* out = (u32*)(a.out + (u64)blockIdx.x * a.stride);
    for (int i = threadIdx.x; i < a.stride / 2; i += THREADS) out[i] = pack(input(2 * i), input(2 * i + 1));
}
