// Fused residual add and RMSNorm: adds an update to the residual, and writes OUTPUTS differently weighted norms of the sum.
// One block handles one token.
//
// The update is `branch0`, or with two branches the sum of both, each after its own norm. With SANDWICH the update
// is normalized too. With no branch the residual is unchanged. The weights are in the order in which they are applied.
//
// Compile-time parameters: HIDDEN, EPSILON, BRANCHES, SANDWICH, OUTPUTS.

#include "common/vec8.cuh"

constexpr int GROUPS = HIDDEN / 8, WARPS = (GROUPS + 31) / 32;
constexpr int INNER = (BRANCHES == 2 ? 2 : 0) + SANDWICH, WEIGHTS = INNER + OUTPUTS;
static_assert(HIDDEN % 8 == 0 && WARPS <= 32 && WEIGHTS <= 4);

// Each call has its own `sums`, so that one barrier is enough.
template <int COUNT>
DEVICE void normalize(Vec8* rows, float (*sums)[WARPS]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const float sum = sum_over<32>(rows[i].squares());
    if (threadIdx.x % 32 == 0) sums[i][threadIdx.x / 32] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    float total = 0.f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += sums[i][warp];
    rows[i] = rows[i] * rsqrtf(total / HIDDEN + float(EPSILON));
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
add_rms_norm(In<bf16, int4> residual, Optional<In<bf16, int4>> branch0, Optional<In<bf16, int4>> branch1,
             In<bf16, int4> weight0, Optional<In<bf16, int4>> weight1, Optional<In<bf16, int4>> weight2,
             Optional<In<bf16, int4>> weight3, Optional<In<bf16, u16>> residual_scale,
             Optional<In<bf16, u16>> last_output_scale, Out<bf16, int4> new_residual, Out<bf16, int4> outputs) {
  __shared__ float sums[4][WARPS];
  const bool exists = threadIdx.x < GROUPS;
  const u64 at = u64(blockIdx.x) * GROUPS + threadIdx.x;
  const int4* const sources[] = {weight0, weight1, weight2, weight3};
  int4 weights[WEIGHTS];
#pragma unroll
  for (int i = 0; i < WEIGHTS; ++i) weights[i] = exists ? __ldg(sources[i] + threadIdx.x) : int4{};
  const float scale = residual_scale ? low_bf16(*residual_scale) : 1.f;
  const float last = last_output_scale ? low_bf16(*last_output_scale) : 1.f;
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int4 loaded[] = {exists ? load(residual + at) : int4{}, exists && BRANCHES > 0 ? load(branch0 + at) : int4{},
                         exists && BRANCHES > 1 ? load(branch1 + at) : int4{}};
  keep_loads_together();
  Vec8 sum = widen(loaded[0]), updates[] = {widen(loaded[1]), widen(loaded[2])};
  if constexpr (BRANCHES == 2) {
    normalize<2>(updates, sums);
    updates[0] = updates[0] * widen(weights[0]) + updates[1] * widen(weights[1]);
  }
  if constexpr (SANDWICH) {
    normalize<1>(updates, sums + 2);
    updates[0] = updates[0] * widen(weights[INNER - 1]);
  }
  if (BRANCHES) sum = (sum + updates[0]) * scale;
  if (BRANCHES && exists) new_residual[at] = sum.bf16();
  normalize<1>(&sum, sums + 3);
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i)
    if (exists)
      outputs[u64(i) * gridDim.x * GROUPS + at] = (sum * widen(weights[INNER + i]) * (i + 1 < OUTPUTS ? 1.f : last)).bf16();
}
