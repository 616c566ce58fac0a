// One MoE projection as a GEMV, for a few tokens. It is latency-bound, so nothing is sorted or staged in shared memory.
//
// A block computes 16 weight rows for one output row. In the up projection that row is a (token, choice) pair. In the down
// projection it is a token, summed over its CHOICES experts. SPLIT warps split K, and each loads BATCH chunks at a time.
//
// Compile-time parameters: ACTIVATION, CHOICES, SPLIT, BATCH.

#include "common/activation.cuh"
#include "moe/nvfp4_dequant.cuh"
#include "moe/routing.cuh"

constexpr int WARPS = CHOICES * SPLIT;
constexpr bool DOWN = ACTIVATION == NONE;
static_assert(WARPS <= 32 && (DOWN || CHOICES == 1));

// `overlaps` promises that the previous kernel writes none of the inputs, and lets this one start only after its own PDL
// wait. This one then runs beside it, and waits only to write.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
moe_gemv(In<AnyOf<int, u32, i64>, int> ids, Optional<In<int>> expert_map, int id_stride, int global_experts,
         In<bf16, int> input, In<u8> weights, In<float> global_scales, Out<bf16, u16> output, int slabs, int chunks,
         int pairs_per_row, Optional<In<float, int>> router_weights, int overlaps) {
  const TopkIds topk{ids, expert_map, id_stride, global_experts};
  __shared__ float partials[WARPS][16];
  const int strip = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int pair = blockIdx.y * CHOICES + warp / SPLIT;
  // The down projection starts only after this wait, so it may read the routing and its weights at once.
  if (!DOWN && !overlaps) wait_for_previous_kernel();
  let_next_kernel_start();

  const int expert = topk.local(topk.id(pair));
  // mma has eight columns and a pair needs one. So column g takes step g % 4 of a chunk, and each step has its own sums.
  float sums[4][4] = {}, factor = 0.f;
  if (expert >= 0) {
    const u8* slab = weights + (u64(expert) * slabs + strip / 4) * chunks * CHUNK_BYTES;
    const int thread = strip % 4 * 32 + lane;
    const int* row = input + pair / pairs_per_row * chunks * 32 + lane / 4 % 4 * 8 + lane % 4;
    factor = global_scales[expert] * (router_weights ? __int_as_float(load(router_weights + pair)) : 1.f);
    for (int first = warp % SPLIT * BATCH; first < chunks; first += SPLIT * BATCH) {
      int4 words[BATCH];
      int2 scales[BATCH];
      int left[BATCH], right[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u8* chunk = slab + min(first + i, chunks - 1) * CHUNK_BYTES;
        words[i] = load(reinterpret_cast<const int4*>(chunk) + thread);
        scales[i] = load(reinterpret_cast<const int2*>(chunk + CHUNK_VALUE_BYTES) + thread / 4);
      }
      if (DOWN && !overlaps) wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        left[i] = first + i < chunks ? load(row + (first + i) * 32) : 0;
        right[i] = first + i < chunks ? load(row + (first + i) * 32 + 4) : 0;
      }
      keep_loads_together();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        u32 operand[4];
        dequant_to_bf16<false>(operand, words[i].x, scales[i].x), warp_mma(sums[0], operand, left[i], right[i]);
        dequant_to_bf16<true>(operand, words[i].y, scales[i].x), warp_mma(sums[1], operand, left[i], right[i]);
        dequant_to_bf16<false>(operand, words[i].z, scales[i].y), warp_mma(sums[2], operand, left[i], right[i]);
        dequant_to_bf16<true>(operand, words[i].w, scales[i].y), warp_mma(sums[3], operand, left[i], right[i]);
      }
    }
  }

  // A row's first thread has columns 0 and 1, and its second 2 and 3.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float own = lane % 2 ? sums[2][2 * half] + sums[3][2 * half + 1] : sums[0][2 * half] + sums[1][2 * half + 1];
    const float row_sum = own + __shfl_xor_sync(~0u, own, 1);
    if (lane % 4 == 0) partials[warp][8 * half + lane / 4] = row_sum * factor;
  }
  __syncthreads();
  if (warp > 0) return;
  float total = 0.f;
#pragma unroll
  for (int from = 0; from < WARPS; ++from) total += partials[from][lane % 16];
  constexpr int OUTPUTS = gated(ACTIVATION) ? 8 : 16;
  const float result = activate<ACTIVATION>(total) * (gated(ACTIVATION) ? __shfl_down_sync(~0u, total, 8) : 1.f);
  // Also for a token with no expert here, which has not waited yet.
  if (DOWN || overlaps) wait_for_previous_kernel();
  if (lane < OUTPUTS) output[(blockIdx.y * gridDim.x + strip) * OUTPUTS + lane] = pack_bf16(result, 0.f);
}
