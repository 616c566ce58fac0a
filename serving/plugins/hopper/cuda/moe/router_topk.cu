// Fused router: the gate's GEMM, each token's TOP_K experts, and their weights.
//
// A cluster handles eight tokens. Each warp multiplies 16 experts by one K split, and sends its partial logits to the block
// that owns the token. There one warp sums them in a fixed order and takes the top k.
//
// Compile-time parameters: HIDDEN, and those of select_topk.cuh.

#include "moe/select_topk.cuh"

constexpr int TOKENS = 8, WARPS = 16, BATCH = 4;
constexpr int STRIPS = (EXPERTS + 15) / 16, UNITS = HIDDEN / 32, BATCHES = (UNITS + BATCH - 1) / BATCH;
constexpr int K_SPLITS = TOKENS * WARPS / STRIPS < BATCHES ? TOKENS * WARPS / STRIPS : BATCHES;
static_assert(K_SPLITS >= 1 && HIDDEN % 32 == 0);

extern "C" __global__ void __cluster_dims__(TOKENS, 1, 1) __launch_bounds__(32 * WARPS)
router_topk(In<bf16, int4> hidden, In<bf16, int4> gate, Optional<In<bool, volatile bool>> is_padding,
            Optional<In<float>> bias, Optional<In<bf16, u16>> expert_scales, Out<float> weights, Out<int> ids, int tokens) {
  __shared__ float partials[K_SPLITS][STRIPS * 16];
  __shared__ u64 arrivals;
  const u32 filled = __cvta_generic_to_shared(&arrivals);
  const int lane = threadIdx.x % 32, worker = threadIdx.x / 32 * TOKENS + blockIdx.x;
  const int strip = worker % STRIPS, k_split = worker / STRIPS, first_token = blockIdx.y * TOKENS;
  if (threadIdx.x == 0) {
    barrier_init(filled, 1);
    barrier_arrive_expecting(filled, sizeof(partials));
  }
  __syncwarp();
  publish_barriers();
  let_next_kernel_start();

  // A thread reads eight adjacent columns of both operands, which only reorders the sum.
  float sums[4] = {};
  for (int first = k_split * BATCH; k_split < K_SPLITS && first < UNITS; first += K_SPLITS * BATCH) {
    int4 upper[BATCH], lower[BATCH], token[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int4* column = gate + min(first + i, UNITS - 1) * 4 + lane % 4;
      upper[i] = load(column + min(strip * 16 + lane / 4, EXPERTS - 1) * UNITS * 4);
      lower[i] = load(column + min(strip * 16 + lane / 4 + 8, EXPERTS - 1) * UNITS * 4);
    }
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const bool exists = first_token + lane / 4 < tokens && first + i < UNITS;
      token[i] = exists ? load(hidden + ((first_token + lane / 4) * UNITS + first + i) * 4 + lane % 4) : int4{};
    }
    keep_loads_together();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      warp_mma(sums, {u32(upper[i].x), u32(lower[i].x), u32(upper[i].y), u32(lower[i].y)}, token[i].x, token[i].y);
      warp_mma(sums, {u32(upper[i].z), u32(lower[i].z), u32(upper[i].w), u32(lower[i].w)}, token[i].z, token[i].w);
    }
  }

  const int own_token = first_token + blockIdx.x;
  const bool selects = threadIdx.x < 32 && own_token < tokens;
  if (selects) wait_for_previous_kernel();
  const bool padding = selects && is_padding && is_padding[own_token];
  wait_for_cluster();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int owner = lane % 4 * 2 + i % 2;
    if (k_split < K_SPLITS && first_token + owner < tokens)
      send(owner, __cvta_generic_to_shared(&partials[k_split][strip * 16 + lane / 4 + i / 2 * 8]), filled, sums[i]);
  }
  if (!selects) return;
  barrier_wait(filled, 0);
  const auto logit = [&](int id) {
    float sum = 0.f;
#pragma unroll
    for (int part = 0; part < K_SPLITS; ++part) sum += partials[part][id];
    return sum;
  };
  select_topk(logit, padding, bias, expert_scales, weights + own_token * TOP_K, ids + own_token * TOP_K);
}
