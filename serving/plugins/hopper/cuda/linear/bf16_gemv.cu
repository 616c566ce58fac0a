// BF16 GEMV for up to eight tokens, with an optional gated activation. A block computes 16 weight rows: with an activation,
// eight gate rows and their eight up rows.
//
// The block's warps split K. It loads its first weights before the PDL wait, while memory would otherwise be idle.
//
// Compile-time parameters: ACTIVATION, COLUMNS, WARPS, BATCH.

#include "common/activation.cuh"

// A thread reads eight adjacent columns of both operands, which only reorders the sum.
constexpr int UNITS = COLUMNS / 32;
constexpr bool GATED = gated(ACTIVATION);
static_assert(COLUMNS % 32 == 0 && WARPS >= 4);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
bf16_gemv(In<bf16, int4> input, In<bf16, int4> weights, Out<bf16, u16> output, int tokens, int output_size) {
  __shared__ float partials[WARPS][4][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_row = blockIdx.x * (GATED ? 8 : 16), to_lower = GATED ? output_size : 8;
  const auto row_at = [&](int upper, int half) { return weights + u64(first_row + upper + half * to_lower) * UNITS * 4; };

  float sums[4] = {};
  int4 upper[BATCH], lower[BATCH], token[BATCH];
  const auto load_weights = [&](int first) {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int column = min(first + i, UNITS - 1) * 4 + lane % 4;
      upper[i] = load(row_at(lane / 4, 0) + column), lower[i] = load(row_at(lane / 4, 1) + column);
    }
  };
  load_weights(warp * BATCH);
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (int first = warp * BATCH; first < UNITS; first += WARPS * BATCH) {
    if (first != warp * BATCH) load_weights(first);
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      token[i] = lane / 4 < tokens && first + i < UNITS ? load(input + (lane / 4 * UNITS + first + i) * 4 + lane % 4) : int4{};
    keep_loads_together();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      warp_mma(sums, {u32(upper[i].x), u32(lower[i].x), u32(upper[i].y), u32(lower[i].y)}, token[i].x, token[i].y);
      warp_mma(sums, {u32(upper[i].z), u32(lower[i].z), u32(upper[i].w), u32(lower[i].w)}, token[i].z, token[i].w);
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) partials[warp][i][lane] = sums[i];
  __syncthreads();
  // Warp i sums accumulator i over all warps.
  const int own_token = lane % 4 * 2 + warp % 2;
  if (warp >= (GATED ? 2 : 4) || own_token >= tokens) return;
  float total = 0.f, up = GATED ? 0.f : 1.f;
#pragma unroll
  for (int from = 0; from < WARPS; ++from) total += partials[from][warp][lane], up += GATED ? partials[from][warp + 2][lane] : 0.f;
  output[own_token * output_size + first_row + warp / 2 * 8 + lane / 4] = pack_bf16(activate<ACTIVATION>(total) * up, 0.f);
}
