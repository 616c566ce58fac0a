// Joins the results of a row's spans, in a fixed order. WORKERS warps share out the spans of 128 values of one head.
//
// Set by the compiler's caller: HEAD, WARPS, WORKERS.

#include "spans.cuh"

constexpr int SLICES = HEAD / 128, BATCH = 8;
static_assert(HEAD % 128 == 0 && WARPS % WORKERS == 0);

// A weighted sum whose weights are relative to 2^most.
struct Blend {
  float4 sum = {};
  float most = -3e38f, total = 0.f;

  DEVICE void add(float4 values, float logarithm, float weight) {
    const float highest = fmaxf(most, logarithm), old = two_to_the(most - highest), own = two_to_the(logarithm - highest);
    sum = {sum.x * old + values.x * own, sum.y * old + values.y * own,
           sum.z * old + values.z * own, sum.w * old + values.w * own};
    most = highest, total = total * old + weight * own;
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
merge(const RowSpans* row_spans, const int4* parts, const int* log_totals, int2* output, int row_slices) {
  __shared__ float4 sums[WARPS][32];
  __shared__ float2 weights[WARPS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slice = blockIdx.x * (WARPS / WORKERS) + warp / WORKERS;
  // attend.cu has waited for the plan.
  const auto [first, count] = load(reinterpret_cast<const int2*>(row_spans) + blockIdx.y);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (count == 1) return;

  Blend blend;
  for (int base = warp % WORKERS; slice < row_slices && base < count; base += WORKERS * BATCH) {
    int4 values[BATCH];
    int logarithms[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u64 at = u64(first + min(base + i * WORKERS, count - 1)) * row_slices + slice;
      values[i] = load(parts + at * 32 + lane), logarithms[i] = load(log_totals + at / SLICES);
    }
    keep_loads_together();
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (base + i * WORKERS < count) blend.add(reinterpret_cast<float4&>(values[i]), __int_as_float(logarithms[i]), 1.f);
  }
  if (WORKERS > 1) {
    sums[warp][lane] = blend.sum;
    if (lane == 0) weights[warp] = {blend.most, blend.total};
    __syncthreads();
    if (warp % WORKERS) return;
#pragma unroll
    for (int other = 1; other < WORKERS; ++other)
      blend.add(sums[warp + other][lane], weights[warp + other].x, weights[warp + other].y);
  }
  const float inverse = 1.f / blend.total;
  if (slice < row_slices)
    output[(u64(blockIdx.y) * row_slices + slice) * 32 + lane] =
        make_int2(pack_bf16(blend.sum.x * inverse, blend.sum.y * inverse),
                  pack_bf16(blend.sum.z * inverse, blend.sum.w * inverse));
}
