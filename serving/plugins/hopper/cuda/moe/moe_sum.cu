// Weighted sum of each token's expert outputs, in float32 and in a fixed order. A thread handles a vector of 8 channels.

#include "moe/routing.cuh"

extern "C" __global__ void __launch_bounds__(128)
moe_sum(In<AnyOf<int, u32, i64>, int> ids, Optional<In<int>> expert_map, int id_stride, int global_experts,
        In<bf16, int4> expert_outputs, Optional<In<float, int>> router_weights, Out<bf16, int4> output, int top_k,
        int row_vectors) {
  const TopkIds topk{ids, expert_map, id_stride, global_experts};
  const int token = blockIdx.x, vector = blockIdx.y * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (vector >= row_vectors) return;

  constexpr int BATCH = 8;  // loads in flight
  float sum[8] = {};
  for (int base = 0; base < top_k; base += BATCH) {
    int4 rows[BATCH];
    int chosen[BATCH], weights[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      chosen[i] = -1;
      if (base + i >= top_k) continue;
      const int pair = token * top_k + base + i;
      rows[i] = load(expert_outputs + u64(pair) * row_vectors + vector);
      chosen[i] = topk.id(pair);
      weights[i] = router_weights ? load(router_weights + pair) : __float_as_int(1.f);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      // Nothing wrote the row of another rank's expert, so it may hold anything.
      if (topk.local(chosen[i]) < 0) continue;
      const int words[4] = {rows[i].x, rows[i].y, rows[i].z, rows[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sum[2 * j] += __int_as_float(weights[i]) * low_bf16(words[j]);
        sum[2 * j + 1] += __int_as_float(weights[i]) * high_bf16(words[j]);
      }
    }
  }
  output[u64(token) * row_vectors + vector] = make_int4(
      pack_bf16(sum[0], sum[1]), pack_bf16(sum[2], sum[3]), pack_bf16(sum[4], sum[5]), pack_bf16(sum[6], sum[7]));
}
