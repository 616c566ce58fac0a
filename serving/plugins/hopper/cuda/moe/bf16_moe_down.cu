// The down projections after bf16_moe_up, summed over a token's experts. A warp computes one output of one token.
//
// Compile-time parameters: HIDDEN, INTERMEDIATE, TOP_K, SHARED_SLICES, WARPS.

#include "common/vec8.cuh"

constexpr int EXPERT_VECTORS = INTERMEDIATE / 8, VECTORS = (TOP_K + SHARED_SLICES) * EXPERT_VECTORS, LOADS = VECTORS / 32;
static_assert(INTERMEDIATE % 8 == 0 && VECTORS % 32 == 0 && HIDDEN % WARPS == 0 && TOP_K <= 32);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
bf16_moe_down(In<bf16, int4> activated, In<int> ids, In<bf16, int4> routed, In<bf16, int4> shared, Out<bf16, u16> output) {
  const int lane = threadIdx.x % 32, row = blockIdx.x * WARPS + threadIdx.x / 32, token = blockIdx.y;
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int own_id = lane < TOP_K ? max(load(ids + token * TOP_K + lane), 0) : 0;
  int4 x[LOADS], weights[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const int vector = 32 * i + lane, choice = vector / EXPERT_VECTORS;
    const int expert = __shfl_sync(~0u, own_id, choice % 32);
    x[i] = load(activated + token * VECTORS + vector);
    weights[i] = load(choice < TOP_K ? routed + (u64(expert) * HIDDEN + row) * EXPERT_VECTORS + vector % EXPERT_VECTORS
                                     : shared + (row * SHARED_SLICES - TOP_K) * EXPERT_VECTORS + vector);
  }
  keep_loads_together();
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) sum += widen(x[i]).dot(widen(weights[i]));
  sum = sum_over<32>(sum);
  if (lane == 0) output[token * HIDDEN + row] = pack_bf16(sum, 0.f);
}
