// Sorts (token, choice) pairs by expert, and cuts each expert's pairs into GEMM tiles of nearly equal size.
//
// Every block counts all pairs and then scatters only its own range of them, so no block waits for another.

#include "moe/routing.cuh"

constexpr int THREADS = 1024;  // also the maximum number of experts on a rank

// The block-wide prefix sum, excluding this thread's value.
DEVICE int exclusive_scan(int value, int* warp_totals) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  auto warp_scan = [lane](int sum) {
    for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(~0u, sum, step);
      if (lane >= step) sum += lower;
    }
    return sum;
  };
  const int inclusive = warp_scan(value);
  if (lane == 31) warp_totals[warp] = inclusive;
  __syncthreads();
  const int total = warp_totals[lane];
  return __shfl_sync(~0u, warp_scan(total) - total, warp) + inclusive - value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
moe_sort(In<AnyOf<int, u32, i64>, int> ids, Optional<In<int>> expert_map, int id_stride, int global_experts,
         Out<int> sorted_pairs, Out<int, Tile> tiles, Out<int, Counts> counts, int pairs, int tile_tokens,
         int width_step) {
  const TopkIds topk{ids, expert_map, id_stride, global_experts};
  __shared__ int earlier[THREADS], later[THREADS], warp_totals[2][32];
  const int expert = threadIdx.x;
  earlier[expert] = later[expert] = 0;
  let_next_kernel_start();
  wait_for_previous_kernel();
  __syncthreads();

  const int block_pairs = (pairs + gridDim.x - 1) / gridDim.x, first = blockIdx.x * block_pairs;
  const int end = min(pairs, first + block_pairs), own = first + threadIdx.x;
  // Loaded early, so that a small batch waits for memory only once.
  const int own_id = own < end ? topk.id(own) : -1;
  constexpr int BATCH = 8;  // loads in flight
  for (int base = threadIdx.x; base < pairs; base += BATCH * THREADS) {
    int batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch[i] = base + i * THREADS < pairs ? topk.id(base + i * THREADS) : -1;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int chosen = topk.local(batch[i]);
      if (chosen >= 0) atomicAdd((base + i * THREADS < first ? earlier : later) + chosen, 1);
    }
  }
  __syncthreads();

  const int count = earlier[expert] + later[expert];
  const int start = exclusive_scan(count, warp_totals[0]);
  earlier[expert] += start;
  if (blockIdx.x == 0) {
    const int own_tiles = (count + tile_tokens - 1) / tile_tokens;
    const int first_tile = exclusive_scan(own_tiles, warp_totals[1]);
    for (int i = 0, done = 0; i < own_tiles; ++i) {
      // Rounded up to a tile width that the GEMM supports, so that only the last tile is padded.
      const int left = count - done, even = (left + own_tiles - i - 1) / (own_tiles - i);
      const int size = min(left, (even + width_step - 1) / width_step * width_step);
      tiles[first_tile + i] = {expert, start + done, size, 0};
      done += size;
    }
    if (expert == THREADS - 1) *counts = {first_tile + own_tiles, 0};
  }
  __syncthreads();

  for (int pair = own; pair < end; pair += THREADS) {
    const int chosen = topk.local(pair == own ? own_id : topk.id(pair));
    if (chosen >= 0) sorted_pairs[atomicAdd(earlier + chosen, 1)] = pair;
  }
}
