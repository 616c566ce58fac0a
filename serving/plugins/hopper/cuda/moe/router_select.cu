// The top-k of a router whose gate is too large for router_topk.cu. A block sums one token's partial logits, and selects.
//
// Compile-time parameters: K_SPLITS, and those of select_topk.cuh.

#include "moe/select_topk.cuh"

extern "C" __global__ void __launch_bounds__(32 * LANE_EXPERTS)
router_select(In<float, int> partials, Optional<In<bool, volatile bool>> is_padding, Optional<In<float>> bias,
              Optional<In<bf16, u16>> expert_scales, Out<float> weights, Out<int> ids) {
  __shared__ float logits[32 * LANE_EXPERTS], biases[32 * LANE_EXPERTS];
  const int token = blockIdx.x, expert = min(threadIdx.x, EXPERTS - 1);
  biases[threadIdx.x] = bias ? bias[expert] : 0.f;
  wait_for_previous_kernel();
  let_next_kernel_start();

  int parts[K_SPLITS];
#pragma unroll
  for (int i = 0; i < K_SPLITS; ++i) parts[i] = load(partials + (token * K_SPLITS + i) * EXPERTS + expert);
  const bool padding = is_padding && is_padding[token];
  keep_loads_together();
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < K_SPLITS; ++i) sum += __int_as_float(parts[i]);
  logits[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x < 32)
    select_topk([&](int id) { return logits[id]; }, padding, bias ? biases : nullptr, expert_scales,
                weights + token * TOP_K, ids + token * TOP_K);
}
