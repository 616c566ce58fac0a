// The gate and up projections of BF16 experts for a few tokens, with SiLU and the routing weight. A warp computes one
// output of one token's expert.
//
// The shared expert counts as SHARED_SLICES more experts, whose weight is the sigmoid of its own gate.
//
// Compile-time parameters: HIDDEN, INTERMEDIATE, TOP_K, SHARED_SLICES, WARPS.

#include "common/activation.cuh"
#include "common/vec8.cuh"

constexpr int ROW_VECTORS = HIDDEN / 8, LOADS = ROW_VECTORS / 32;
static_assert(HIDDEN % 256 == 0 && INTERMEDIATE % WARPS == 0);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
bf16_moe_up(In<bf16, int4> hidden, In<int> ids, In<float, int> router_weights, In<bf16, int4> routed, In<bf16, int4> shared,
            In<bf16, int4> shared_gate, Out<bf16, u16> activated) {
  const int lane = threadIdx.x % 32, row = blockIdx.x * WARPS + threadIdx.x / 32, choice = blockIdx.y, token = blockIdx.z;
  const bool is_shared = choice >= TOP_K;
  wait_for_previous_kernel();
  let_next_kernel_start();

  // A padding token has expert -1 and weight 0.
  const int expert = is_shared ? 0 : max(load(ids + token * TOP_K + choice), 0);
  const float routing_weight = is_shared ? 0.f : __int_as_float(load(router_weights + token * TOP_K + choice));
  const int4* const gate_row = is_shared ? shared + ((choice - TOP_K) * INTERMEDIATE + row) * ROW_VECTORS
                                         : routed + (u64(expert) * 2 * INTERMEDIATE + row) * ROW_VECTORS;
  const int4* const up_row = gate_row + (is_shared ? SHARED_SLICES : 1) * INTERMEDIATE * ROW_VECTORS;
  int4 x[LOADS], gates[LOADS], ups[LOADS], shared_gates[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const int column = 32 * i + lane;
    x[i] = load(hidden + token * ROW_VECTORS + column);
    gates[i] = load(gate_row + column), ups[i] = load(up_row + column);
    shared_gates[i] = is_shared ? __ldg(shared_gate + column) : int4{};
  }
  keep_loads_together();
  float gate = 0.f, up = 0.f, logit = 0.f;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const Vec8 input = widen(x[i]);
    gate += input.dot(widen(gates[i])), up += input.dot(widen(ups[i]));
    if (is_shared) logit += input.dot(widen(shared_gates[i]));
  }
  gate = sum_over<32>(gate), up = sum_over<32>(up), logit = sum_over<32>(logit);
  const float weight = is_shared ? 1.f / (1.f + __expf(-logit)) : routing_weight;
  if (lane == 0)
    activated[(token * gridDim.y + choice) * INTERMEDIATE + row] = pack_bf16(weight * activate<SILU>(gate) * up, 0.f);
}
