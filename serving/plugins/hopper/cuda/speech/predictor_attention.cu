// QK-norm, RoPE, the KV cache write and attention, for one new position of a sequence of at most POSITIONS.
// A block handles one token's KV head, and each of its warps one query head. The head size is 128.
//
// Compile-time parameters: GROUP, POSITIONS, EPSILON.

#include "common/vec8.cuh"

constexpr int HEAD_SIZE = 128, HEAD_VECTORS = HEAD_SIZE / 4;

// A lane holds four adjacent values of a head.
DEVICE float4 widen(int2 v) { return {low_bf16(v.x), high_bf16(v.x), low_bf16(v.y), high_bf16(v.y)}; }
DEVICE int2 narrow(float4 v) { return make_int2(pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)); }
DEVICE float head_dot(float4 a, float4 b) { return sum_over<32>(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w); }

DEVICE float4 norm_and_rotate(float4 head, float4 weight, float4 cos, float4 sin) {
  const float scale = rsqrtf(head_dot(head, head) / HEAD_SIZE + float(EPSILON));
  const float sign = threadIdx.x % 32 < 16 ? -1.f : 1.f;
  const auto rotated = [&](float own, float cosine, float sine) {
    return scale * (own * cosine + sign * __shfl_xor_sync(~0u, own, 16) * sine);
  };
  return {rotated(head.x * weight.x, cos.x, sin.x), rotated(head.y * weight.y, cos.y, sin.y),
          rotated(head.z * weight.z, cos.z, sin.z), rotated(head.w * weight.w, cos.w, sin.w)};
}

extern "C" __global__ void __launch_bounds__(32 * GROUP)
predictor_attention(In<bf16, int2> qkv, In<bf16, int2> query_weight, In<bf16, int2> key_weight, In<float, float4> cos_sin,
                    Out<bf16, int2> cache, Out<bf16, int2> output, int position) {
  const int lane = threadIdx.x % 32, kv_heads = gridDim.x, kv_head = blockIdx.x, token = blockIdx.y;
  const int heads = kv_heads * GROUP, head = kv_head * GROUP + threadIdx.x / 32;
  const float4 query_scale = widen(query_weight[lane]), key_scale = widen(key_weight[lane]);
  const float4* const angles = cos_sin + position * HEAD_VECTORS + lane % 16;
  const float4 cos = angles[0], sin = angles[16];
  const int2* const row = qkv + token * (heads + 2 * kv_heads) * HEAD_VECTORS + lane;
  int2* const cached = cache + (token * kv_heads + kv_head) * POSITIONS * 2 * HEAD_VECTORS + lane;
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int2 raw_query = load(row + head * HEAD_VECTORS), raw_key = load(row + (heads + kv_head) * HEAD_VECTORS);
  const int2 value = load(row + (heads + kv_heads + kv_head) * HEAD_VECTORS);
  int2 keys[POSITIONS], values[POSITIONS];
#pragma unroll
  for (int i = 0; i < POSITIONS; ++i) {
    keys[i] = i < position ? load(cached + 2 * i * HEAD_VECTORS) : int2{};
    values[i] = i < position ? load(cached + (2 * i + 1) * HEAD_VECTORS) : int2{};
  }
  keep_loads_together();
  const float4 query = norm_and_rotate(widen(raw_query), query_scale, cos, sin);
  const int2 key = narrow(norm_and_rotate(widen(raw_key), key_scale, cos, sin));
  if (threadIdx.x < 32) cached[2 * position * HEAD_VECTORS] = key, cached[(2 * position + 1) * HEAD_VECTORS] = value;

  float scores[POSITIONS], largest = -3e38f;
#pragma unroll
  for (int i = 0; i < POSITIONS; ++i) {
    scores[i] = head_dot(query, widen(i == position ? key : keys[i])) * rsqrtf(HEAD_SIZE);
    if (i <= position) largest = fmaxf(largest, scores[i]);
  }
  float4 sum = {};
  float total = 0.f;
#pragma unroll
  for (int i = 0; i < POSITIONS; ++i) {
    const float weight = i <= position ? __expf(scores[i] - largest) : 0.f;
    const float4 v = widen(i == position ? value : values[i]);
    sum = {sum.x + weight * v.x, sum.y + weight * v.y, sum.z + weight * v.z, sum.w + weight * v.w};
    total += weight;
  }
  const float scale = 1.f / total;
  output[(token * heads + head) * HEAD_VECTORS + lane] = narrow({sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale});
}
