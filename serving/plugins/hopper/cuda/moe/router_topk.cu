// Fused softmax router: the gate's GEMM, each token's TOP_K experts, and their weights.
//
// A cluster handles eight tokens. Each warp multiplies 16 experts by one K split, and sends its partial logits to the block
// that owns the token. There one warp sums them in a fixed order and takes the top k. Ties go to the lower expert id.
//
// Compile-time parameters: EXPERTS, HIDDEN, TOP_K, RENORMALIZE.

constexpr int TOKENS = 8, WARPS = 16, BATCH = 4;
constexpr int STRIPS = (EXPERTS + 15) / 16, UNITS = HIDDEN / 32;
constexpr int K_SPLITS = TOKENS * WARPS / STRIPS < 16 ? TOKENS * WARPS / STRIPS : 16;
constexpr int LANE_EXPERTS = (EXPERTS + 31) / 32;
static_assert(K_SPLITS >= 1 && HIDDEN % 32 == 0 && TOP_K <= 32 && TOP_K <= EXPERTS);

// An integer key that sorts as the float does. It is never 0, which marks an expert that cannot be selected.
DEVICE u32 key_of(float value) { return max(__float_as_uint(value) ^ (__float_as_int(value) >> 31 | 0x80000000), 1u); }
DEVICE float value_of(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000)); }

DEVICE void select_topk(const float (&partials)[K_SPLITS][STRIPS * 16], bool padding, const u16* expert_scales,
                        float* weights, int* ids, int lane) {
  u32 keys[LANE_EXPERTS];
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    float logit = 0.f;
#pragma unroll
    for (int k_split = 0; k_split < K_SPLITS; ++k_split) logit += partials[k_split][min(lane + 32 * i, EXPERTS - 1)];
    keys[i] = lane + 32 * i < EXPERTS ? key_of(logit) : 0;
  }
  u32 own_key = 0, own_id = 0;
  for (int choice = 0; choice < TOP_K; ++choice) {
    u32 best = 0, id = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i)
      if (keys[i] > best) best = keys[i], id = lane + 32 * i;
    const u32 winning = warp_max(best), winner = ~warp_max(best == winning ? ~id : 0);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) keys[i] = lane + 32 * i == winner ? 0 : keys[i];
    if (lane == choice) own_key = winning, own_id = winner;
  }
  const float max_logit = value_of(__shfl_sync(~0u, own_key, 0));
  const float own = lane < TOP_K ? __expf(value_of(own_key) - max_logit) : 0.f;
  float total = own;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) total += !RENORMALIZE && keys[i] ? __expf(value_of(keys[i]) - max_logit) : 0.f;
#pragma unroll
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  const float scale = expert_scales ? low_bf16(expert_scales[own_id]) : 1.f;
  if (lane < TOP_K) weights[lane] = padding ? 0.f : own / total * scale, ids[lane] = padding ? -1 : own_id;
}

extern "C" __global__ void __cluster_dims__(TOKENS, 1, 1) __launch_bounds__(32 * WARPS)
router_topk(In<bf16, int4> hidden, In<bf16, int4> gate, Optional<In<bool, volatile bool>> is_padding,
            Optional<In<bf16, u16>> expert_scales, Out<float> weights, Out<int> ids, int tokens) {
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
  select_topk(partials, padding, expert_scales, weights + own_token * TOP_K, ids + own_token * TOP_K, lane);
}
