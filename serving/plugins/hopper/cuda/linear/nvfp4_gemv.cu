// NVFP4 GEMV for up to eight tokens, on weights in Marlin's layout (see ops/linear/marlin_layout.py).
//
// It is latency-bound. A cluster of SPLIT blocks computes 64 rows. Its warps split K and issue
// all their weight loads at once, and the partial sums are reduced in distributed shared memory, in a fixed order.
//
// Compile-time parameters: SPLIT, WARPS, and BATCH, the number of 16-column steps that a warp has in flight.

#include "linear/marlin_dequant.cuh"

constexpr int TOKEN_PAIRS = 4, WORKERS = SPLIT * WARPS, OWNED_ROWS = 64 / SPLIT;

DEVICE void multiply(float (&sums)[4], u32 word, u32 scale_bytes, int left, int right) {
  u32 operand[4];
  dequant_to_bf16(operand, word, scale_bytes);
  warp_mma(sums, operand, left, right);
}

extern "C" __global__ void __cluster_dims__(SPLIT, 1, 1) __launch_bounds__(32 * WARPS)
nvfp4_gemv(In<bf16, int> input, In<int, int4> words, In<AnyOf<e4m3, u8>, int2> scales, In<float> global_scale,
           Out<bf16, u16> output, int tokens, int rows, int steps) {
  __shared__ float2 partials[WORKERS][TOKEN_PAIRS][OWNED_ROWS];
  __shared__ u64 arrivals;
  const u32 filled = __cvta_generic_to_shared(&arrivals);
  const int pairs = (tokens + 1) / 2, worker = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  const float factor = *global_scale * DEQUANT_SCALE;
  if (threadIdx.x == 0) {
    barrier_init(filled, 1);
    barrier_arrive_expecting(filled, WORKERS * pairs * OWNED_ROWS * sizeof(float2));
  }
  __syncwarp();
  publish_barriers();

  float sums[4][4] = {};
  for (int first = worker * BATCH; first < steps; first += WORKERS * BATCH) {
    int4 values[BATCH];
    int2 factors[BATCH];
    int left[BATCH], right[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u64 tile = min(first + i, steps - 1) * gridDim.y + blockIdx.y;
      values[i] = load(words + tile * 32 + lane);
      factors[i] = load(scales + tile * 8 + lane / 4);
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const bool exists = lane / 4 < tokens && first + i < steps;
      const int* from = input + (lane / 4 * steps + first + i) * 8 + lane % 4;
      left[i] = exists ? load(from) : 0;
      right[i] = exists ? load(from + 4) : 0;
    }
    keep_loads_together();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      multiply(sums[0], values[i].x, factors[i].x, left[i], right[i]);
      multiply(sums[1], values[i].y, factors[i].x >> 8, left[i], right[i]);
      multiply(sums[2], values[i].z, factors[i].y, left[i], right[i]);
      multiply(sums[3], values[i].w, factors[i].y >> 8, left[i], right[i]);
    }
  }

  wait_for_cluster();
  if (lane % 4 < pairs) {
#pragma unroll
    for (int row = 0; row < 64; row += 8) {
      const float* pair = sums[row / 16] + row % 16 / 4;
      const u32 to = __cvta_generic_to_shared(&partials[worker][lane % 4][row % OWNED_ROWS + lane / 4]);
      send(row / OWNED_ROWS, to, filled, pair[0], pair[1]);
    }
  }

  for (int at = threadIdx.x; at < pairs * OWNED_ROWS; at += 32 * WARPS) {
    barrier_wait(filled, 0);
    const int pair = at / OWNED_ROWS, row = blockIdx.y * 64 + blockIdx.x * OWNED_ROWS + at % OWNED_ROWS;
    float2 total = {};
#pragma unroll
    for (int from = 0; from < WORKERS; ++from) {
      const float2 part = partials[from][pair][at % OWNED_ROWS];
      total.x += part.x, total.y += part.y;
    }
    const u32 packed = pack_bf16(total.x * factor, total.y * factor);
    if (row < rows) output[2 * pair * rows + row] = packed;
    if (row < rows && 2 * pair + 1 < tokens) output[(2 * pair + 1) * rows + row] = packed >> 16;
  }
}
