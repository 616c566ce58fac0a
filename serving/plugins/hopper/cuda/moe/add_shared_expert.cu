// Adds a shared expert's output to the routed experts', for one token in each block. With a `gate`, the shared expert's
// is first multiplied by the sigmoid of the gate's product with the layer's input.
//
// Compile-time parameters: HIDDEN.

#include "common/vec8.cuh"

constexpr int GROUPS = HIDDEN / 8, WARPS = (GROUPS + 31) / 32;
static_assert(HIDDEN % 8 == 0 && WARPS <= 32);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
add_shared_expert(In<bf16, int4> routed, In<bf16, int4> shared, In<bf16, int4> input, Optional<In<bf16, int4>> gate,
                  Out<bf16, int4> output) {
  __shared__ float sums[WARPS];
  const bool exists = threadIdx.x < GROUPS;
  const u64 at = u64(blockIdx.x) * GROUPS + min(threadIdx.x, GROUPS - 1);
  const int4 weights = gate && exists ? __ldg(gate + threadIdx.x) : int4{};
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int4 loaded[] = {load(routed + at), load(shared + at), gate ? load(input + at) : int4{}};
  keep_loads_together();
  float factor = 1.f;
  if (gate) {
    const float sum = sum_over<32>(widen(loaded[2]).dot(widen(weights)));
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    float logit = 0.f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) logit += sums[warp];
    factor = 1.f / (1.f + __expf(-logit));
  }
  if (exists) output[at] = (widen(loaded[0]) + widen(loaded[1]) * factor).bf16();
}
