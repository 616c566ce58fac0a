// Split-KV attention of eight MLA heads over the cached tokens that an indexer selected. Applies RoPE to the queries.
//
// A cached token has vLLM's fp8_ds_mla format: a latent of 512 E4M3 values, which is both key and value, a float32 scale
// for each 128 of them, and a rotated key of 64 BF16 values. Each of a block's four warps takes a quarter of all three,
// and they add their scores in shared memory. So a warp needs few registers, and a block writes one partial result.
//
// Compile-time parameters: SCALE, MAX_SPLIT_TOKENS, STAGES, SHARED_BYTES.

#include "attention/tile.cuh"

constexpr int WARPS = 4, HEADS = 8, LATENT = 512, STEPS = LATENT / WARPS / 16;
constexpr int SCALES_AT = LATENT, ROPE_AT = SCALES_AT + 16, TOKEN_BYTES = ROPE_AT + 128, TOKEN_CHUNKS = TOKEN_BYTES / 16;
constexpr int TILES = 2, STAGE_TOKENS = 16 * TILES, STAGE_BYTES = STAGE_TOKENS * TOKEN_BYTES;
// A probability times a scale is rounded to float16. This moves scales of 2^-13 (vLLM's smallest) to 2^5 into its range.
constexpr float PROB_GAIN = 1024.f;
static_assert(STAGES * STAGE_BYTES + MAX_SPLIT_TOKENS * sizeof(i64) == SHARED_BYTES);
static_assert(TOKEN_CHUNKS % 2, "so that eight tokens' chunks lie in different banks");

// Eight threads copy a token. One that was not selected has a negative offset, and is zero-filled.
DEVICE void fetch(u32 stage, const int4* cache, const i64* offsets) {
#pragma unroll
  for (int first = 0; first < STAGE_TOKENS; first += 4 * WARPS) {
    const int token = first + threadIdx.x / 8, part = threadIdx.x % 8;
    const i64 offset = offsets[token];
    const int4* const from = cache + max(offset, 0ll) + part;
#pragma unroll
    for (int chunk = 0; chunk < TOKEN_CHUNKS; chunk += 8)
      if (chunk + part < TOKEN_CHUNKS)
        copy_16_bytes_or_zeros(stage + token * TOKEN_BYTES + (chunk + part) * 16, from + chunk, offset >= 0);
  }
}

// Interleaved RoPE of one pair. `table` has 32 cosines and then 32 sines.
DEVICE u32 rotated(u32 pair, const u16* table) {
  const float cosine = low_bf16(table[0]), sine = low_bf16(table[32]), even = low_bf16(pair), odd = high_bf16(pair);
  return pack_bf16(even * cosine - odd * sine, odd * cosine + even * sine);
}

// The grid is splits, rows and groups of heads. `page_stride` is in units of 16 bytes, and `rope_stride`, from one head's
// query to the next, in pairs. With several splits, each writes `partials` and `lse` for split_kv_combine.cu.
// `prefetches` promises that all but the queries was written before the previous kernel's PDL wait.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
sparse_mla(In<bf16, int2> latent_queries, In<bf16, int> rope_queries, int rope_stride, In<i64, int2> positions,
           In<bf16, u16> cos_sin, In<int> selected, int top_k, In<int> row_requests, In<int> block_table,
           int table_stride, int table_width, In<u8, int4> cache, int page_stride, int page_tokens, int prefetches,
           Out<bf16, u32> output, Out<float, float2> partials, Out<float> lse) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ float4 warp_scores[WARPS][TILES][32];
  __shared__ int warp_ends[WARPS];
  const u32 ring = __cvta_generic_to_shared(shared);
  i64* const offsets = reinterpret_cast<i64*>(shared + STAGES * STAGE_BYTES);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = blockIdx.y, split_tokens = top_k / gridDim.x;
  if (!prefetches) wait_for_previous_kernel();

  const int* const table = block_table + i64(load(row_requests + row)) * table_stride;
  const u16* const angles = cos_sin + i64(load(positions + row).x) * 64 + warp * 8 + lane % 4;
  int end = 0;
#pragma unroll 4
  for (int at = threadIdx.x; at < split_tokens; at += 32 * WARPS) {
    const int token = load(selected + i64(row) * top_k + blockIdx.x * split_tokens + at);
    const bool exists = token >= 0 && token / page_tokens < table_width;
    offsets[at] = exists ? i64(load(table + token / page_tokens)) * page_stride + token % page_tokens * TOKEN_CHUNKS : -1;
    end = exists ? at + 1 : end;
  }
  end = warp_max(end);
  if (lane == 0) warp_ends[warp] = end;
  __syncthreads();
  const int stages = (warp_max(warp_ends[lane % WARPS]) + STAGE_TOKENS - 1) / STAGE_TOKENS;
  const auto prefetch = [&](int stage) {
    if (stage < stages) fetch(ring + stage % STAGES * STAGE_BYTES, cache, offsets + stage * STAGE_TOKENS);
    end_group_of_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) prefetch(stage);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int heads = gridDim.z * HEADS, query = row * heads + blockIdx.z * HEADS + lane / 4;
  int2 words[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    words[step] = load(latent_queries + (i64(query) * WARPS * STEPS + warp * STEPS + step) * 4 + lane % 4);
  const int* const pairs = rope_queries + i64(query) * rope_stride + warp * 8 + lane % 4;
  const u32 rope[] = {rotated(load(pairs), angles), rotated(load(pairs + 4), angles + 4)};
  u32 operands[STEPS][2];
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    operands[step][0] = bf16_to_f16(words[step].x), operands[step][1] = bf16_to_f16(words[step].y);

  float sums[STEPS][4] = {};
  OnlineSoftmax softmax;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    const u32 buffer = ring + stage % STAGES * STAGE_BYTES, own_row = buffer + lane % 16 * TOKEN_BYTES + lane / 16 * 16;
    const auto columns = [&](int tile, int at) { return own_row + tile * 16 * TOKEN_BYTES + at; };
    wait_for_groups_of_copies<STAGES - 1>();
    __syncthreads();
    float scales[TILES][2];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      float latent[2][4] = {}, scores[4] = {};
      u32 keys[4];
#pragma unroll
      for (int i = 0; i < STEPS / 2; ++i) {
        load_matrices(keys, columns(tile, warp * 128 + i * 32));
        score_e4m3(latent[0], keys[0], keys[1], operands[2 * i]), score_e4m3(latent[1], keys[2], keys[3], operands[2 * i + 1]);
      }
      load_matrices(keys, columns(tile, ROPE_AT + warp * 32));
      warp_mma(scores, keys, rope[0], rope[1]);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        scales[tile][half] =
            __uint_as_float(load_shared(buffer + (tile * 16 + half * 8 + lane / 4) * TOKEN_BYTES + SCALES_AT + warp * 4));
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] += (latent[0][i] + latent[1][i]) * scales[tile][i / 2];
      warp_scores[warp][tile][lane] = {scores[0], scores[1], scores[2], scores[3]};
    }
    __syncthreads();

    float probs[TILES][4] = {};
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (int from = 0; from < WARPS; ++from) {
        const float4 part = warp_scores[from][tile][lane];
        probs[tile][0] += part.x, probs[tile][1] += part.y, probs[tile][2] += part.z, probs[tile][3] += part.w;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool exists = offsets[stage * STAGE_TOKENS + tile * 16 + i / 2 * 8 + lane / 4] >= 0;
        probs[tile][i] = exists ? probs[tile][i] * (float(SCALE) * LOG2_E) : MASKED;
      }
    }
    softmax.update(probs, sums);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const float gains[] = {scales[tile][0] * PROB_GAIN, scales[tile][1] * PROB_GAIN};
      const u32 upper = transposed(pack_f16(probs[tile][0] * gains[0], probs[tile][1] * gains[0]));
      const u32 lower = transposed(pack_f16(probs[tile][2] * gains[1], probs[tile][3] * gains[1]));
#pragma unroll
      for (int i = 0; i < STEPS / 2; ++i) {
        u32 values[4];
        load_transposed(values, columns(tile, warp * 128 + i * 32));
        add_e4m3_values(sums[2 * i], values[0], values[1], upper, lower);
        add_e4m3_values(sums[2 * i + 1], values[2], values[3], upper, lower);
      }
    }
    __syncthreads();
    prefetch(stage + STAGES);
  }

#pragma unroll
  for (int column = 0; column < 2; ++column) {
    // A split with no selected token gets zeros, and no weight.
    const float total = softmax.total(column), inverse = stages ? 1.f / (total * PROB_GAIN) : 0.f;
    const i64 at = (i64(row) * gridDim.x + blockIdx.x) * heads + blockIdx.z * HEADS + lane % 4 * 2 + column;
    if (gridDim.x > 1 && threadIdx.x < 4) lse[at] = stages ? softmax.row_max[column] + __log2f(total) : MASKED;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const float even = sums[step][column] * inverse, odd = sums[step][column + 2] * inverse;
      const i64 pair = at * (LATENT / 2) + (warp * STEPS + step) * 8 + lane / 4;
      if (gridDim.x > 1) partials[pair] = {even, odd};
      else output[pair] = pack_bf16(even, odd);
    }
  }
}
