// From the joint projection to attention: normalizes and rotates queries and keys, and writes the cache.
//
// A thread has eight values of each half of a head, which are the pairs that rotate together. A slot of -1 is padding.
// In interleaved M-RoPE, the first HEIGHTS frequencies of the form 3n + 1 and WIDTHS of 3n + 2 have positions of their own.
//
// Set by the compiler's caller: HEAD, QUERIES, KEYS, EPSILON, NORM_VALUES, FP8, HEIGHTS, WIDTHS, THREADS.

#include "eights.cuh"

constexpr int PARTS = HEAD / 16, HEADS = QUERIES + 2 * KEYS, AXES = HEIGHTS + WIDTHS ? 3 : 1;
static_assert(32 % PARTS == 0);

DEVICE void store(void* head, int part, const Eight& low, const Eight& high, const float* scale) {
  if (scale) {
    const float factor = 1.f / *scale;
    static_cast<int2*>(head)[part] = (low * factor).e4m3(), static_cast<int2*>(head)[PARTS + part] = (high * factor).e4m3();
  } else {
    static_cast<int4*>(head)[part] = low.bf16(), static_cast<int4*>(head)[PARTS + part] = high.bf16();
  }
}

// Queries are rounded to E4M3 where there is a `query_scale`. The cache's strides count 16 bytes.
extern "C" __global__ void __launch_bounds__(THREADS)
heads(const int4* projected, const int2* positions, int axis_stride, const int4* angles, const int4* query_weight,
      const int4* key_weight, u8* queries, const float* query_scale, const int2* slots, int slot_count, int4* cache,
      int page_stride, int head_stride, int token_stride, int page_tokens, const float* key_scale,
      const float* value_scale, int tokens) {
  const u32 own = (blockIdx.x * THREADS + threadIdx.x) / PARTS, part = threadIdx.x % PARTS;
  const u32 token = min(own / HEADS, tokens - 1), head = own % HEADS;
  const bool is_query = head < QUERIES, is_value = head >= QUERIES + KEYS;
  const int4* weight = (is_query ? query_weight : key_weight) + part;
  const int4 weights[] = {__ldg(weight), __ldg(weight + PARTS)};
  // Positions and slots date from before the layer's first norm, which has waited for them.
  const int slot = token < slot_count ? load(slots + token).x : -1;
  int4 cosines[AXES], sines[AXES];
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const int4* row = angles + u64(load(positions + axis * axis_stride + token).x) * 2 * PARTS + part;
    cosines[axis] = __ldg(row), sines[axis] = __ldg(row + PARTS);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int4* from = projected + (u64(token) * HEADS + head) * 2 * PARTS + part;
  const int4 halves[] = {load(from), load(from + PARTS)};
  keep_loads_together();
  Eight low = widen(halves[0]), high = widen(halves[1]);
  const float inverse = rsqrtf(sum_over<PARTS>(low.squares() + high.squares()) / HEAD + float(EPSILON));
  if (!is_value || NORM_VALUES) low = low * inverse, high = high * inverse;
  if (!is_value) {
    Eight cosine = widen(cosines[0]), sine = widen(sines[0]);
#pragma unroll
    for (int axis = 1; axis < AXES; ++axis)
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (const int frequency = part * 8 + i; frequency % 3 == axis && frequency / 3 < (axis == 1 ? HEIGHTS : WIDTHS))
          cosine.at[i] = widen(cosines[axis]).at[i], sine.at[i] = widen(sines[axis]).at[i];
    const Eight left = low * widen(weights[0]), right = high * widen(weights[1]);
    low = left * cosine + right * sine * -1.f, high = right * cosine + left * sine;
  }

  if (own / HEADS >= tokens) return;
  if (is_query) {
    store(queries + (u64(token) * QUERIES + head) * HEAD * (query_scale ? 1 : 2), part, low, high, query_scale);
  } else if (slot >= 0) {
    int4* row = cache + u64(slot / page_tokens) * page_stride + u64((head - QUERIES) % KEYS) * head_stride +
                u64(slot % page_tokens) * token_stride;
    store(row + is_value * PARTS * (FP8 ? 1 : 2), part, low, high, !FP8 ? nullptr : is_value ? value_scale : key_scale);
  }
}
