// pool_states: the mean or the maximum of each run of rows.
// Shapes: states [rows, width] bf16; out [runs, width] f32, and `rounded` the same in bf16.
// Layout: a block takes 256 columns of one run. Its warps take the run's rows in turn, counted from
//         its first, so the order of the sum follows from the run's length alone.
// Needs:  width % 8 == 0; no empty run.
// Bound:  memory, 2 * rows * width bytes.
// Check:  the reference checks of the pooling models.
#include "common/common.cuh"

SHARED struct Run {
    int first_row, rows;
};

struct Args {
    const Run* runs;
    const bf16* states;
    float* out;
    Optional<bf16> rounded;
    int width;
    bool takes_maximum;
};

constexpr int WARPS = 8, COLUMNS = 256;

KERNEL void __launch_bounds__(32 * WARPS) pool_states(Args a) {
    __shared__ Eight parts[WARPS][COLUMNS / 8];
    int strips = (a.width + COLUMNS - 1) / COLUMNS, index = blockIdx.x / strips, strip = blockIdx.x % strips * COLUMNS;
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Run run = a.runs[index];
    auto join = [&](float x, float y) { return a.takes_maximum ? fmaxf(x, y) : x + y; };

    Eight part;
    UNROLL for (int i = 0; i < 8; i++) part.v[i] = a.takes_maximum ? -INFINITY : 0;
    if (strip + 8 * lane < a.width) {
        _Pragma("unroll 4") for (int row = warp; row < run.rows; row += WARPS) {
            Eight x = load8(a.states + (u64)(run.first_row + row) * a.width + strip + 8 * lane);
            UNROLL for (int i = 0; i < 8; i++) part.v[i] = join(part.v[i], x.v[i]);
        }
    }
    parts[warp][lane] = part;
    __syncthreads();

    if (strip + threadIdx.x >= a.width) return;
    float value = parts[0][threadIdx.x / 8].v[threadIdx.x % 8];
    UNROLL for (int w = 1; w < WARPS; w++) value = join(value, parts[w][threadIdx.x / 8].v[threadIdx.x % 8]);
    if (!a.takes_maximum) value /= run.rows;
    u64 at = (u64)index * a.width + strip + threadIdx.x;
    a.out[at] = value;
    if (a.rounded) a.rounded[at] = pack(value, 0);
}
