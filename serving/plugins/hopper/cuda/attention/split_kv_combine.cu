// Combines the partial results of a row's KV splits, in a fixed order. WORKERS warps divide the splits of one slice, which
// is 128 values of one head.
//
// Compile-time parameters: HEAD_SIZE, WARPS, WORKERS, and BATCH, the number of splits that a worker loads at once.

#include "attention/kv_split.cuh"

constexpr int SLICES = HEAD_SIZE / 128;
static_assert(HEAD_SIZE % 128 == 0 && WARPS % WORKERS == 0);

// A weighted sum whose weights are relative to 2^row_max.
struct SoftmaxSum {
  float4 sum = {};
  float row_max = -3e38f, total = 0.f;

  DEVICE void add(float4 values, float log_weight, float weight) {
    const float new_max = fmaxf(row_max, log_weight);
    const float old = exp2_approx(row_max - new_max), own = exp2_approx(log_weight - new_max);
    sum = {sum.x * old + values.x * own, sum.y * old + values.y * own,
           sum.z * old + values.z * own, sum.w * old + values.w * own};
    row_max = new_max, total = total * old + weight * own;
  }
};

// A row's partial results are `pack` apart. Without `row_splits`, each row has `even_splits` of them.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
split_kv_combine(Optional<In<int, RowSplits>> row_splits, int even_splits, int pack, In<float, int4> partials,
                 In<float, int> lse, Out<bf16, int2> output, int row_slices) {
  __shared__ float4 sums[WARPS][32];
  __shared__ float2 weights[WARPS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slice = blockIdx.x * (WARPS / WORKERS) + warp / WORKERS;
  // Safe before the PDL wait: decode_attention.cu has waited for the plan.
  const auto [first, count] = row_splits ? load(reinterpret_cast<const int2*>(row_splits) + blockIdx.y)
                                         : make_int2(blockIdx.y * even_splits, even_splits);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (count == 1) return;

  SoftmaxSum combined;
  for (int base = warp % WORKERS; slice < row_slices && base < count; base += WORKERS * BATCH) {
    int4 values[BATCH];
    int log_weights[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u64 at = u64(first + min(base + i * WORKERS, count - 1) * pack) * row_slices + slice;
      values[i] = load(partials + at * 32 + lane), log_weights[i] = load(lse + at / SLICES);
    }
    keep_loads_together();
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (base + i * WORKERS < count)
        combined.add(reinterpret_cast<float4&>(values[i]), __int_as_float(log_weights[i]), 1.f);
  }
  if (WORKERS > 1) {
    sums[warp][lane] = combined.sum;
    if (lane == 0) weights[warp] = {combined.row_max, combined.total};
    __syncthreads();
    if (warp % WORKERS) return;
#pragma unroll
    for (int other = 1; other < WORKERS; ++other)
      combined.add(sums[warp + other][lane], weights[warp + other].x, weights[warp + other].y);
  }
  const float inverse = 1.f / combined.total;
  if (slice < row_slices)
    output[(u64(blockIdx.y) * row_slices + slice) * 32 + lane] =
        make_int2(pack_bf16(combined.sum.x * inverse, combined.sum.y * inverse),
                  pack_bf16(combined.sum.z * inverse, combined.sum.w * inverse));
}
