// Split-KV decode attention with GQA. A block is one warp. It streams one split of one KV head for its GROUP query heads,
// in up to PACK adjacent rows of a request.
//
// Cached tokens are the rows of each MMA and queries the columns, so a small GQA group wastes little. An FP8 KV cache
// is widened to float16, and neither queries nor probabilities are rounded to 8 bits.
//
// Compile-time parameters: HEAD_SIZE, GROUP, PACK, WINDOW, FP8, SCALE, STAGES, SHARED_BYTES.

#include "attention/kv_split.cuh"
#include "attention/tile.cuh"

// A cached token is its key and then its value, in chunks of 16 bytes. One MMA step covers 16 values.
constexpr int STEPS = HEAD_SIZE / 16, CHUNKS = STEPS * (FP8 ? 2 : 4), STAGE_BYTES = KV_TILE * CHUNKS * 16;
static_assert(GROUP * PACK <= 8 && CHUNKS % 16 == 0 && STAGES * STAGE_BYTES == SHARED_BYTES);

// Swizzled, so that eight tokens' chunks lie in different banks.
DEVICE u32 chunk_at(u32 stage, int token, int chunk) { return stage + (token * CHUNKS + (chunk ^ token % 8)) * 16; }

// Tokens outside the split may hold anything, even NaN, so they are zero-filled.
DEVICE void fetch(u32 stage, const int4* tile, int token_stride, int begin, int end) {
#pragma unroll
  for (int i = 0; i < KV_TILE * CHUNKS / 32; ++i) {
    const int token = CHUNKS < 32 ? 2 * i + threadIdx.x / 16 : 32 * i / CHUNKS;
    const int chunk = CHUNKS < 32 ? threadIdx.x % 16 : 32 * i % CHUNKS + threadIdx.x;
    copy_16_bytes_or_zeros(chunk_at(stage, token, chunk), tile + token * token_stride + chunk,
                           token >= begin && token < end);
  }
}

DEVICE void load_query(u32 (&operands)[STEPS][2], const int* query) {
  const int quarter = threadIdx.x % 4;
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int* from = query + step * 8;
    const int2 words = FP8 ? load(reinterpret_cast<const int2*>(from) + quarter)
                           : int2{load(from + quarter), load(from + quarter + 4)};
    operands[step][0] = words.x, operands[step][1] = words.y;
  }
  keep_loads_together();
#pragma unroll
  for (int i = 0; FP8 && i < 2 * STEPS; ++i) operands[i / 2][i % 2] = bf16_to_f16(operands[i / 2][i % 2]);
}

DEVICE void score(float (&scores)[4], u32 stage, const u32 (&queries)[STEPS][2]) {
  float others[4] = {};
#pragma unroll
  for (int i = 0; i < CHUNKS / 4; ++i) {
    u32 keys[4];
    load_matrices(keys, chunk_at(stage, threadIdx.x % 16, 2 * i + threadIdx.x / 16));
    if constexpr (FP8) {
      score_e4m3(scores, keys[0], keys[1], queries[2 * i]), score_e4m3(others, keys[2], keys[3], queries[2 * i + 1]);
    } else {
      warp_mma(i % 2 ? others : scores, keys, queries[i][0], queries[i][1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) scores[i] += others[i];
}

DEVICE void add_values(float (&sums)[STEPS][4], u32 stage, const float (&probs)[4]) {
  const u32 left = transposed(FP8 ? pack_f16(probs[0], probs[1]) : pack_bf16(probs[0], probs[1]));
  const u32 right = transposed(FP8 ? pack_f16(probs[2], probs[3]) : pack_bf16(probs[2], probs[3]));
#pragma unroll
  for (int i = 0; i < CHUNKS / 4; ++i) {
    u32 values[4];
    load_transposed(values, chunk_at(stage, threadIdx.x % 16, CHUNKS / 2 + 2 * i + threadIdx.x / 16));
    if constexpr (FP8) {
      add_e4m3_values(sums[2 * i], values[0], values[1], left, right);
      add_e4m3_values(sums[2 * i + 1], values[2], values[3], left, right);
    } else {
      warp_mma(sums[i], {values[0], values[2], values[1], values[3]}, left, right);
    }
  }
}

// The cache's strides are in units of 16 bytes. If a row has several splits, each writes `partials` and `lse` (the base-2
// log-sum-exp) for split_kv_combine.cu. Otherwise it writes `output`.
extern "C" __global__ void __launch_bounds__(32)
decode_attention(In<int, KvSplit> splits, In<int> block_table, int table_stride, In<bf16, int> queries,
                 In<AnyOf<bf16, e4m3, u8>, int4> cache, int page_stride, int head_stride, int token_stride,
                 int page_tokens, In<float> key_scale, In<float> value_scale, Out<bf16, u16> output,
                 Out<float> partials, Out<float> lse) {
  extern __shared__ __align__(128) u8 shared[];
  const u32 ring = __cvta_generic_to_shared(shared);
  const int lane = threadIdx.x, heads = gridDim.x * GROUP, first_head = blockIdx.x * GROUP;
  // Safe before the PDL wait: the plan and block table precede qk_norm_rope_cache.cu, which has waited for them.
  const int4 words = load(reinterpret_cast<const int4*>(splits + blockIdx.y));
  const int2 more = PACK > 1 ? load(reinterpret_cast<const int2*>(&splits[blockIdx.y].rows)) : int2{1, 0};
  const KvSplit split{words.x, words.y, words.z, words.w, more.x, more.y};
  if (split.request < 0) return wait_for_previous_kernel();
  const int first = split.begin / KV_TILE, tiles = (split.end + KV_TILE - 1) / KV_TILE - first;
  const float factor = float(SCALE) * LOG2_E * (FP8 ? *key_scale : 1.f), v_scale = FP8 ? *value_scale : 1.f;

  // Each thread holds the offset of one of the next 32 tiles.
  const auto locate = [&](int tile) {
    const int token = (first + tile) * KV_TILE;
    const int page = tile < tiles ? load(block_table + u64(split.request) * table_stride + token / page_tokens) : 0;
    return u64(page) * page_stride + u64(blockIdx.x) * head_stride + u64(token % page_tokens) * token_stride;
  };
  u64 tile_offset = locate(lane);
  const auto prefetch = [&](int tile) {
    if (tile < tiles) {
      const int token = (first + tile) * KV_TILE;
      fetch(ring + tile % STAGES * STAGE_BYTES, cache + __shfl_sync(~0u, tile_offset, tile % 32), token_stride,
            split.begin - token, split.end - token);
      if (tile % 32 == 31) tile_offset = locate(tile + 1 + lane);
    }
    end_group_of_copies();
  };
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (int tile = 0; tile < STAGES; ++tile) prefetch(tile);
  const int row = split.row < 0 ? ~split.row : split.row;
  u32 operands[STEPS][2];
  // Column c is head c % GROUP of row c / GROUP. Columns past the last row repeat it.
  const auto row_of = [&](int column) { return min(column / GROUP, split.rows - 1); };
  load_query(operands, queries + (u64(row + row_of(lane / 4)) * heads + first_head + lane / 4 % GROUP) * HEAD_SIZE / 2);
  int begins[] = {split.begin, split.begin}, ends[] = {split.end, split.end};
#pragma unroll
  for (int query = 0; PACK > 1 && query < 2; ++query) {
    const int end = split.context_end - (split.rows - 1 - row_of(lane % 4 * 2 + query));
    begins[query] = max(split.begin, WINDOW ? end - WINDOW : 0), ends[query] = min(split.end, end);
  }

  float sums[STEPS][4] = {};
  OnlineSoftmax softmax;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = ring + tile % STAGES * STAGE_BYTES;
    wait_for_groups_of_copies<STAGES - 1>();
    __syncwarp();
    float probs[1][4] = {};
    score(probs[0], stage, operands);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = (first + tile) * KV_TILE + lane / 4 + i / 2 * 8;
      probs[0][i] = token >= begins[i % 2] && token < ends[i % 2] ? probs[0][i] * factor : MASKED;
    }
    softmax.update(probs, sums);
    add_values(sums, stage, probs[0]);
    __syncwarp();
    prefetch(tile + STAGES);
  }

#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const float total = softmax.total(query);
    const int column = lane % 4 * 2 + query;
    if (column / GROUP >= split.rows) continue;
    // Padding attends to nothing, and gets zeros.
    const float inverse = tiles ? v_scale / total : 0.f;
    const u64 at = u64((split.row < 0 ? blockIdx.y * PACK : row) + column / GROUP) * heads + first_head + column % GROUP;
    const u64 own = at * HEAD_SIZE + lane / 4 * (FP8 ? 2 : 1);
    if (split.row < 0 && lane < 4) lse[at] = softmax.row_max[query] + __log2f(total);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const float upper = sums[step][query] * inverse, lower = sums[step][query + 2] * inverse;
      const u64 to = own + 16 * step;
      if (split.row < 0 && FP8) *reinterpret_cast<float2*>(partials + to) = {upper, lower};
      else if (split.row < 0) partials[to] = upper, partials[to + 8] = lower;
      else if (FP8) *reinterpret_cast<u32*>(output + to) = pack_bf16(upper, lower);
      else output[to] = pack_bf16(upper, 0.f), output[to + 8] = pack_bf16(lower, 0.f);
    }
  }
}
