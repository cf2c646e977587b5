// classify: a reranker's logit for each vector, dot(x, weights) + bias. After a dense layer's matmul, x is
//         first replaced by tanh(x + dense_bias).
// Shapes: x [vectors, width], the weights and dense_bias [width], and out [vectors], all f32.
// Layout: a warp for each vector.
// Bound:  latency.
// Check:  the reference checks of the rerankers.
#include "common/common.cuh"

struct Args {
    const float* x;
    Optional<const float> dense_bias;
    const float* weights;
    float* out;
    float bias;
    int width;
    bool follows_dense;
};

KERNEL void __launch_bounds__(32) classify(Args a) {
    float sum = 0;
    for (int column = threadIdx.x; column < a.width; column += 32) {
        float x = a.x[(u64)blockIdx.x * a.width + column];
        if (a.dense_bias) x += a.dense_bias[column];
        sum = fmaf(a.follows_dense ? tanhf(x) : x, a.weights[column], sum);
    }
    sum = sum_lanes<32>(sum);
    if (threadIdx.x == 0) a.out[blockIdx.x] = sum + a.bias;
}
