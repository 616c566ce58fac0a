// Fused QK-norm, RoPE and KV cache write, applied to the QKV projection's output.
//
// A thread holds eight values of each half of a head, which NeoX-style RoPE rotates together. A slot of -1 is padding.
// In interleaved M-RoPE, the first MROPE_H frequencies of the form 3n + 1 use the height position, and the first MROPE_W
// of the form 3n + 2 the width position.
//
// With WEIGHTED_NORM the norm comes before RoPE, and with WEIGHTLESS_NORM after it. Temperature tuning multiplies a query
// by 1 + TEMPERATURE * ln(1 + (position + 1) / TEMPERATURE_INTERVAL), with an integer division.
//
// Compile-time parameters: those, and HEAD_SIZE, Q_HEADS, KV_HEADS, EPSILON, ROPE, NORM_VALUES, FP8, THREADS.

#include "common/vec8.cuh"

constexpr int PARTS = HEAD_SIZE / 16, HEADS = Q_HEADS + 2 * KV_HEADS, AXES = MROPE_H + MROPE_W ? 3 : 1;
static_assert(32 % PARTS == 0);

DEVICE void store(void* head, int part, const Vec8& low, const Vec8& high, const float* scale) {
  if (scale) {
    const float factor = 1.f / *scale;
    static_cast<int2*>(head)[part] = (low * factor).e4m3(), static_cast<int2*>(head)[PARTS + part] = (high * factor).e4m3();
  } else {
    static_cast<int4*>(head)[part] = low.bf16(), static_cast<int4*>(head)[PARTS + part] = high.bf16();
  }
}

// Queries are quantized to E4M3 if there is a `query_scale`. The cache's strides are in units of 16 bytes.
extern "C" __global__ void __launch_bounds__(THREADS)
qk_norm_rope_cache(In<bf16, int4> qkv, In<i64, int2> positions, int axis_stride, Optional<In<bf16, int4>> cos_sin,
                   Optional<In<bf16, int4>> query_weight, Optional<In<bf16, int4>> key_weight,
                   Out<AnyOf<bf16, e4m3>, u8> queries, Optional<In<float>> query_scale, Optional<In<i64, int2>> slots,
                   int slot_count, Out<AnyOf<bf16, e4m3, u8>, int4> cache, int page_stride, int head_stride,
                   int token_stride, int page_tokens, In<float> key_scale, In<float> value_scale, int tokens) {
  const u32 own = (blockIdx.x * THREADS + threadIdx.x) / PARTS, part = threadIdx.x % PARTS;
  const u32 token = min(own / HEADS, tokens - 1), head = own % HEADS;
  const bool is_query = head < Q_HEADS, is_value = head >= Q_HEADS + KV_HEADS;
  const int4* weight = (is_query ? query_weight : key_weight) + part;
  const int4 weights[] = {WEIGHTED_NORM ? __ldg(weight) : int4{}, WEIGHTED_NORM ? __ldg(weight + PARTS) : int4{}};
  // Safe before the PDL wait: positions and slots precede the layer's first norm, which has waited for them.
  const int slot = token < slot_count ? load(slots + token).x : -1;
  const int intervals = TEMPERATURE != 0 ? (load(positions + token).x + 1) / TEMPERATURE_INTERVAL : 0;
  int4 cosines[AXES], sines[AXES];
#pragma unroll
  for (int axis = 0; ROPE && axis < AXES; ++axis) {
    const int4* row = cos_sin + u64(load(positions + axis * axis_stride + token).x) * 2 * PARTS + part;
    cosines[axis] = __ldg(row), sines[axis] = __ldg(row + PARTS);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int4* from = qkv + (u64(token) * HEADS + head) * 2 * PARTS + part;
  const int4 halves[] = {load(from), load(from + PARTS)};
  keep_loads_together();
  Vec8 low = widen(halves[0]), high = widen(halves[1]);
  const auto scale = [&](float factor) { low = low * factor, high = high * factor; };
  const auto normalize = [&] {
    const float inverse = rsqrtf(sum_over<PARTS>(low.squares() + high.squares()) / HEAD_SIZE + float(EPSILON));
    if (!is_value || NORM_VALUES) scale(inverse);
  };
  if (WEIGHTED_NORM) normalize();
  if (WEIGHTED_NORM && !is_value) low = low * widen(weights[0]), high = high * widen(weights[1]);
  if (ROPE && !is_value) {
    Vec8 cosine = widen(cosines[0]), sine = widen(sines[0]);
#pragma unroll
    for (int axis = 1; axis < AXES; ++axis)
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (const int frequency = part * 8 + i; frequency % 3 == axis && frequency / 3 < (axis == 1 ? MROPE_H : MROPE_W))
          cosine.at[i] = widen(cosines[axis]).at[i], sine.at[i] = widen(sines[axis]).at[i];
    const Vec8 left = low, right = high;
    low = left * cosine + right * sine * -1.f, high = right * cosine + left * sine;
  }
  if (WEIGHTLESS_NORM) normalize();
  if (TEMPERATURE != 0 && is_query) scale(1.f + float(TEMPERATURE) * logf(1.f + intervals));

  if (own / HEADS >= tokens) return;
  if (is_query) {
    store(queries + (u64(token) * Q_HEADS + head) * HEAD_SIZE * (query_scale ? 1 : 2), part, low, high, query_scale);
  } else if (slot >= 0) {
    int4* row = cache + u64(slot / page_tokens) * page_stride + u64(head - Q_HEADS - is_value * KV_HEADS) * head_stride +
                u64(slot % page_tokens) * token_stride;
    store(row + is_value * PARTS * (FP8 ? 1 : 2), part, low, high, !FP8 ? nullptr : is_value ? value_scale : key_scale);
  }
}
