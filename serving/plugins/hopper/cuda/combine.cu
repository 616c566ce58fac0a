// Sums each token's expert outputs in float32, in a fixed order. A thread has eight channels.

extern "C" __global__ void __launch_bounds__(128)
combine(const int* ids, const int* expert_map, int id_stride, int global_experts, const int4* outputs,
        const int* router_weights, int4* result, int top_k, int groups) {
  const Choices choices{ids, expert_map, id_stride, global_experts};
  const int token = blockIdx.x, group = blockIdx.y * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (group >= groups) return;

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
      rows[i] = load(outputs + u64(pair) * groups + group);
      chosen[i] = choices.id(pair);
      weights[i] = router_weights ? load(router_weights + pair) : __float_as_int(1.f);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      // Nothing wrote the row of another rank's expert, so it may hold anything.
      if (choices.local(chosen[i]) < 0) continue;
      const int words[4] = {rows[i].x, rows[i].y, rows[i].z, rows[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sum[2 * j] += __int_as_float(weights[i]) * low_bf16(words[j]);
        sum[2 * j + 1] += __int_as_float(weights[i]) * high_bf16(words[j]);
      }
    }
  }
  result[u64(token) * groups + group] = make_int4(
      pack_bf16(sum[0], sum[1]), pack_bf16(sum[2], sum[3]), pack_bf16(sum[4], sum[5]), pack_bf16(sum[6], sum[7]));
}
