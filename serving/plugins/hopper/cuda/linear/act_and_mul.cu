// Gated activation: activation(first half of each row) * second half. A thread handles one vector of eight values.
//
// Compile-time parameters: ACTIVATION, THREADS.

#include "common/activation.cuh"
#include "common/vec8.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
act_and_mul(In<bf16, int4> input, Out<bf16, int4> output, int row_vectors, int total_vectors) {
  const u32 at = blockIdx.x * THREADS + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (at >= total_vectors) return;
  const int4* from = input + at + u64(at / row_vectors) * row_vectors;
  const int4 halves[] = {load(from), load(from + row_vectors)};
  Vec8 result = widen(halves[0]);
#pragma unroll
  for (int i = 0; i < 8; ++i) result.at[i] = activate<ACTIVATION>(result.at[i]);
  output[at] = (result * widen(halves[1])).bf16();
}
