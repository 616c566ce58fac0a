// NVFP4 GEMM for up to a few hundred tokens, on weights in Marlin's layout. The weights are wgmma's register operand.
//
// A cluster computes 128 rows by TOKENS tokens, and its blocks split K. In each block, two warps load weights, two load
// tokens and two warpgroups run the MMAs. Partial sums are reduced in distributed shared memory, in a fixed order.
//
// Compile-time parameters: TOKENS, STAGES, BLOCKS_PER_SM, SHARED_BYTES and `mma<TOKENS>`.

#include "linear/marlin_dequant.cuh"

constexpr int STEPS = 8;  // of 16 columns, in a stage
constexpr int TILE_BYTES = 512, TILE_SCALE_BYTES = 64, LINE_BYTES = TOKENS * 128;
constexpr int VALUES_AT = 2 * LINE_BYTES, SCALES_AT = VALUES_AT + STEPS * 2 * TILE_BYTES;
constexpr int STAGE_BYTES = SCALES_AT + STEPS * 2 * TILE_SCALE_BYTES, BARRIERS_AT = STAGES * STAGE_BYTES;
constexpr int MMA_WARPS = 8, LOAD_THREADS = 64, MAX_BLOCKS = 8;
// A unit is a warp's sums for eight tokens.
constexpr int UNIT_BYTES = 32 * sizeof(float4);
static_assert(TOKENS % 8 == 0 && STAGE_BYTES % 1024 == 0 && 1024 + BARRIERS_AT + STAGES * 16 + 8 <= SHARED_BYTES);
static_assert((TOKENS + MAX_BLOCKS) * UNIT_BYTES <= BARRIERS_AT, "the sums are sent into the emptied ring");

struct Ring {
  u32 base, stage = 0, parity = 0;

  DEVICE u32 buffer() const { return base + stage * STAGE_BYTES; }
  DEVICE u32 filled() const { return base + BARRIERS_AT + stage * 16; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE u32 received() const { return base + BARRIERS_AT + STAGES * 16; }
  DEVICE void advance() { parity ^= ++stage == STAGES, stage %= STAGES; }
};

// This block's range of 128-column stages, and its tokens.
struct BlockWork {
  int first, end, first_token, tokens;
};

// Uses 16-byte cp.async, since TMA copies as short as Marlin's tiles take longer to issue than to multiply.
DEVICE void copy_weights(const int4* words, const int4* scales, int slabs, BlockWork work, Ring ring, int thread) {
  constexpr int PIECES = TILE_BYTES / 16, SCALE_PIECES = TILE_SCALE_BYTES / 16;
  static_assert(LOAD_THREADS == 2 * PIECES && LOAD_THREADS == STEPS * 2 * SCALE_PIECES);
  // An odd last slab is read twice, and its second result dropped.
  auto slab = [&](int second) { return min(2 * int(blockIdx.y) + second, slabs - 1); };
  words += slab(thread / PIECES) * PIECES + thread % PIECES;
  scales += (thread / (2 * SCALE_PIECES) * slabs + slab(thread / SCALE_PIECES % 2)) * SCALE_PIECES + thread % SCALE_PIECES;
  for (int stage = work.first; stage < work.end; ++stage, ring.advance()) {
    barrier_wait(ring.emptied(), ring.parity ^ 1);
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      copy_16_bytes(ring.buffer() + VALUES_AT + step * 2 * TILE_BYTES + thread * 16, words, (stage * STEPS + step) * slabs * PIECES);
    copy_16_bytes(ring.buffer() + SCALES_AT + thread * 16, scales, stage * STEPS * slabs * SCALE_PIECES);
    barrier_arrive_after_copies(ring.filled());
  }
}

DEVICE void copy_tokens(const int4* input, int stages, BlockWork work, Ring ring, int thread) {
  const int row = thread / 8, piece = thread % 8;
  const u32 place = row * 128 + (piece ^ row) * 16;
  // Rows past the last token repeat it, which is faster than predicating each copy.
  u32 sources[TOKENS / 8];
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) sources[i] = (work.first_token + min(row + 8 * i, work.tokens - 1)) * stages * 16 + piece;
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int stage = work.first; stage < work.end; ++stage, ring.advance()) {
    barrier_wait(ring.emptied(), ring.parity ^ 1);
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) {
      const u32 to = ring.buffer() + place + i * 1024;
      copy_16_bytes(to, input + stage * 16, sources[i]);
      copy_16_bytes(to + LINE_BYTES, input + stage * 16 + 8, sources[i]);
    }
    barrier_arrive_after_copies(ring.filled());
  }
}

DEVICE void multiply(float (&sums)[TOKENS / 2], BlockWork work, Ring ring, int warp, int lane) {
  const u32 value = VALUES_AT + warp / 4 * TILE_BYTES + lane * 16 + warp % 4 * 4;
  const u32 scale = SCALES_AT + warp / 4 * TILE_SCALE_BYTES + lane / 4 * 8 + warp % 4 / 2 * 4;
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) pin(sums[i] = 0.f);
#pragma unroll 1
  for (int stage = work.first; stage < work.end; ++stage, ring.advance()) {
    barrier_wait(ring.filled(), ring.parity);
    const u64 rows = swizzled_rows(ring.buffer());
    u32 words[STEPS], scales[STEPS];
    auto read = [&](int step) {
      words[step] = load_shared(ring.buffer() + value + step * 2 * TILE_BYTES);
      scales[step] = load_shared(ring.buffer() + scale + step * 2 * TILE_SCALE_BYTES);
    };
    read(0), read(1);
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      u32 operands[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) dequant_to_bf16(operands[i], words[step + i], scales[step + i] >> warp % 2 * 8);
      if (step + 2 < STEPS) read(step + 2), read(step + 3);
      mma_begin();
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<TOKENS>(sums, operands[i], rows + (step / 4 * LINE_BYTES + (step % 4 + i) * 32) / 16);
      mma_commit();
      mma_wait<1>();
    }
    mma_wait<0>();
    if (lane == 0) barrier_arrive(ring.emptied());
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) pin(sums[i]);
}

DEVICE void write_unit(u32* output, int rows, BlockWork work, int unit, float4 sums, float factor, int lane) {
  const u32 upper = transposed(pack_bf16(sums.x * factor, sums.y * factor));
  const u32 lower = transposed(pack_bf16(sums.z * factor, sums.w * factor));
  const int token = unit / MMA_WARPS * 8 + lane / 4;
  const int row = blockIdx.y * 128 + unit % MMA_WARPS * 16 + lane % 4 * 2;
  u32* to = output + (u64(work.first_token + token) * rows + row) / 2;
  if (token < work.tokens && row < rows) to[0] = upper;
  if (token < work.tokens && row + 8 < rows) to[4] = lower;
}

extern "C" __global__ void __launch_bounds__(32 * MMA_WARPS + 2 * LOAD_THREADS, BLOCKS_PER_SM)
nvfp4_gemm(In<bf16, int4> input, In<int, int4> words, In<AnyOf<e4m3, u8>, int4> scales, In<float> global_scale,
           Out<bf16, u32> output, int tokens, int rows, int slabs, int stages) {
  extern __shared__ u8 memory[];
  const Ring ring{(u32(__cvta_generic_to_shared(memory)) + 1023) & ~1023u};
  const int blocks = gridDim.x, block = blockIdx.x, first_token = blockIdx.z * TOKENS;
  const BlockWork work{block * stages / blocks, (block + 1) * stages / blocks, first_token, min(TOKENS, tokens - first_token)};
  const int units = (work.tokens + 7) / 8 * MMA_WARPS, own_units = (units - block + blocks - 1) / blocks;
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    barrier_init(own.filled(), 2 * LOAD_THREADS);
    barrier_init(own.emptied(), MMA_WARPS);
    if (threadIdx.x == 0) {
      barrier_init(ring.received(), 1);
      barrier_arrive_expecting(ring.received(), own_units * blocks * UNIT_BYTES);
    }
    fence_async();
  }
  __syncthreads();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (warp >= MMA_WARPS) {
    const int thread = threadIdx.x % LOAD_THREADS;
    if (warp < MMA_WARPS + LOAD_THREADS / 32) copy_weights(words, scales, slabs, work, ring, thread);
    else copy_tokens(input, stages, work, ring, thread);
    wait_for_own_copies();
    if (blocks > 1) publish_barriers(), wait_for_cluster();
    return;
  }
  const float factor = *global_scale * DEQUANT_SCALE;
  float sums[TOKENS / 2];
  multiply(sums, work, ring, warp, lane);

  if (blocks > 1) publish_barriers(), wait_for_cluster();
  // Exact for so few units, and cheaper than a division.
  const u32 reciprocal = 65535 / blocks + 1;
#pragma unroll
  for (int fragment = 0; fragment < TOKENS / 8; ++fragment) {
    const int unit = fragment * MMA_WARPS + warp, slot = unit * reciprocal >> 16;
    const float4 own{sums[4 * fragment], sums[4 * fragment + 1], sums[4 * fragment + 2], sums[4 * fragment + 3]};
    if (unit >= units) break;
    if (blocks == 1) write_unit(output, rows, work, unit, own, factor, lane);
    else send(unit - slot * blocks, ring.base + (slot * blocks + block) * UNIT_BYTES + lane * 16, ring.received(), own);
  }
  if (blocks == 1) return;
  barrier_wait(ring.received(), 0);
  for (int slot = warp; slot < own_units; slot += MMA_WARPS) {
    float4 total = {};
    for (int from = 0; from < blocks; ++from) {
      u32 part[4];
      load_shared(part, ring.base + (slot * blocks + from) * UNIT_BYTES + lane * 16);
      total.x += __uint_as_float(part[0]), total.y += __uint_as_float(part[1]);
      total.z += __uint_as_float(part[2]), total.w += __uint_as_float(part[3]);
    }
    write_unit(output, rows, work, slot * blocks + block, total, factor, lane);
  }
}
