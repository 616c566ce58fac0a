// The activation of the first half of each row, times its second half. A thread has eight values of each.
//
// Set by the compiler's caller: ACTIVATION, THREADS.

#include "eights.cuh"
#include "operands.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) gate(const int4* input, int4* output, int groups, int count) {
  const u32 at = blockIdx.x * THREADS + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (at >= count) return;
  const int4* from = input + at + u64(at / groups) * groups;
  const int4 halves[] = {load(from), load(from + groups)};
  Eight result = widen(halves[0]);
#pragma unroll
  for (int i = 0; i < 8; ++i) result.at[i] = activate<ACTIVATION>(result.at[i]);
  output[at] = (result * widen(halves[1])).bf16();
}
