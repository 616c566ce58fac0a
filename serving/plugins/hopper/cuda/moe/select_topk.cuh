// One warp selects a token's TOP_K experts and computes their weights. Ties go to the lower expert id.
//
// Scores are the softmax of the logits, or with SIGMOID each one's sigmoid. A bias is added to a sigmoid for the selection
// only. The weights are the scores, which with RENORMALIZE sum to 1, times SCALE and the experts' own scales.
//
// Compile-time parameters: EXPERTS, TOP_K, SIGMOID, RENORMALIZE, SCALE.

constexpr int LANE_EXPERTS = (EXPERTS + 31) / 32;
static_assert(TOP_K <= 32 && TOP_K <= EXPERTS);

// An integer key that sorts as the float does. It is never 0, which marks an expert that cannot be selected.
DEVICE u32 key_of(float value) { return max(__float_as_uint(value) ^ (__float_as_int(value) >> 31 | 0x80000000), 1u); }
DEVICE float value_of(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000)); }
DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

// `logit` maps an expert's id to its logit.
template <class Logit>
DEVICE void select_topk(Logit logit, bool padding, const float* bias, const u16* expert_scales, float* weights, int* ids) {
  const int lane = threadIdx.x % 32;
  u32 keys[LANE_EXPERTS];
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    const int id = min(lane + 32 * i, EXPERTS - 1);
    keys[i] = lane + 32 * i < EXPERTS ? key_of(SIGMOID && bias ? sigmoid(logit(id)) + bias[id] : logit(id)) : 0;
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
  float own = 0.f;
  if (lane < TOP_K) own = SIGMOID ? sigmoid(bias ? logit(own_id) : value_of(own_key)) : __expf(value_of(own_key) - max_logit);
  float total = own;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i)
    total += !SIGMOID && !RENORMALIZE && keys[i] ? __expf(value_of(keys[i]) - max_logit) : 0.f;
#pragma unroll
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  const float weight = SIGMOID && !RENORMALIZE ? own : own / fmaxf(total, 1e-20f);
  const float scale = float(SCALE) * (expert_scales ? low_bf16(expert_scales[own_id]) : 1.f);
  if (lane < TOP_K) weights[lane] = padding ? 0.f : weight * scale, ids[lane] = padding ? -1 : own_id;
}
