// grouped: gemm.cu's matmul for groups of rows with an expert each, on mma.sync for sm_80 and later.
// Shapes: x [rows, k] and w [experts, n, k] bf16; out [rows, n] bf16, or [rows, n / 2] activated.
// Layout: a warp takes 16 columns of a group in turn, and loads its operands straight into
//         registers. A lane reads 8 neighbouring values of k, which is the same shuffle of k for
//         both operands.
// Needs:  groups of up to 32 rows; n % 8 == 0 (16 with the activation); k % 8 == 0.
// Bound:  memory, 2 * n * k bytes a group.
// Check:  the reference checks of the expert families.
#include "common/activation.cuh"
#include "linear/groups.cuh"

struct Args {
    const bf16* x;
    const bf16* w;
    Optional<const float> bias;  // one for each row of w
    bf16* out;
    Groups* groups;
    int n, k;
    Activation activation;
    bool activates;
    bool x_is_one_row;  // which then stands for every group's
};

KERNEL void __launch_bounds__(128) grouped(Args a) {
    int lane = threadIdx.x % 32, strips = (a.n + 15) / 16, warps = gridDim.x * blockDim.x / 32;
    for (int unit = (blockIdx.x * blockDim.x + threadIdx.x) / 32; unit < a.groups->count * strips; unit += warps) {
        Group group = a.groups->list()[unit / strips];
        int column = unit % strips * 16;
        const bf16* w = a.w + (u64)group.expert * a.n * a.k;
        int skipped = a.x_is_one_row ? group.first_row : 0, end = group.end_row - skipped;

        float sum[2][2][4] = {};
        _Pragma("unroll 4") for (int base = 0; base < a.k; base += 32) {
            int k = base + lane % 4 * 8;
            auto load = [&](const bf16* matrix, int row, int rows) {
                return row < rows && k < a.k ? *(const uint4*)(matrix + (u64)row * a.k + k) : uint4{};
            };
            uint4 b[2] = {load(w, column + lane / 4, a.n), load(w, column + 8 + lane / 4, a.n)};
            UNROLL for (int i = 0; i < 2; i++) {
                int row = group.first_row - skipped + 16 * i + lane / 4;
                uint4 upper = load(a.x, row, end), lower = load(a.x, row + 8, end);
                UNROLL for (int j = 0; j < 2; j++) {
                    mma(sum[i][j], {upper.x, lower.x, upper.y, lower.y}, b[j].x, b[j].y);
                    mma(sum[i][j], {upper.z, lower.z, upper.w, lower.w}, b[j].z, b[j].w);
                }
            }
        }

        UNROLL for (int i = 0; a.bias && i < 16; i++) {
            int at = min(column + i / 4 % 2 * 8 + lane % 4 * 2 + i % 2, a.n - 1);
            sum[i / 8][i / 4 % 2][i % 4] += a.bias[group.expert * a.n + at];
        }
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            int row = group.first_row + 8 * eighth + lane / 4, at = eighth % 2 * 2;
            if (row >= group.end_row) continue;
            const auto& s = sum[eighth / 2];
            u32 left = pack(s[0][at], s[0][at + 1]), right = pack(s[1][at], s[1][at + 1]);
            u64 first = (u64)row * a.n + column;
            if (a.activates) {
                ((u32*)(a.out + first / 2))[lane % 4] = gated_pair(a.activation, left, right);
            } else {
                ((u32*)(a.out + first))[lane % 4] = left;
                if (column + 8 < a.n) ((u32*)(a.out + first + 8))[lane % 4] = right;
            }
        }
    }
}
