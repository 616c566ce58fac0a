// One projection of every expert: output[pair] = activation(weights[expert of pair] x input[pair / pairs_per_row]).
//
// The weights are wgmma's register operand, unpacked from FP4 on the way, and the tokens its shared-memory operand.
// So a tile can be as narrow as eight tokens, and one weight layout (see layout.py) serves every batch size.
//
// A block works through items: a tile of tokens times SLABS slabs of 64 weight rows. One warp streams the weights, two
// gather the tokens, and GROUPS warpgroups multiply. They meet in a ring of STAGES buffers of CHUNKS x 64 columns.
//
// Set by the compiler's caller: TOKENS, WIDTH_STEP, GROUPS, GROUP_SLABS, CHUNKS, STAGES, BLOCKS_PER_SM, ACTIVATION,
// and `mma<WIDTH>` for each multiple of WIDTH_STEP.

enum Activation { NONE, SILU, GELU_TANH, RELU2 };

constexpr bool GATED = ACTIVATION == SILU || ACTIVATION == GELU_TANH;
constexpr int SLABS = GROUPS * GROUP_SLABS;
constexpr int CHUNK_VALUE_BYTES = 2048, CHUNK_BYTES = CHUNK_VALUE_BYTES + 256;
constexpr int TOKEN_CHUNK_BYTES = TOKENS * 128;
constexpr int SLAB_OUTPUT_BYTES = GATED ? 64 : 128;
constexpr int STAGING_PITCH = GROUP_SLABS * SLAB_OUTPUT_BYTES + 16;  // the 16 spreads rows over the banks
constexpr int GATHER_THREADS = 64;
// Only the widest tiles need more registers than an even split gives them.
constexpr bool MOVES_REGISTERS = GROUPS == 2 && BLOCKS_PER_SM == 1;
constexpr int LOADER_REGISTERS = 56, MULTIPLIER_REGISTERS = 224;

struct Problem {
  const u8 *input, *weights;
  const float* global_scales;
  u8* output;
  Choices choices;
  const int* sorted;
  const int4* tiles;  // null: every pair is a tile of its own, and nothing was sorted
  const int* tile_count;
  int pairs, pairs_per_row, slabs, chunks;
};

// Addresses in shared memory, and one role's position in the ring.
struct Ring {
  u32 base, stage = 0, parity = 0;

  DEVICE u32 tokens() const { return base + stage * CHUNKS * TOKEN_CHUNK_BYTES; }
  DEVICE u32 weights(int slab) const {
    return base + STAGES * CHUNKS * TOKEN_CHUNK_BYTES + (stage * SLABS + slab) * CHUNKS * CHUNK_BYTES;
  }
  DEVICE u32 staging(int group) const {
    return base + STAGES * CHUNKS * (TOKEN_CHUNK_BYTES + SLABS * CHUNK_BYTES) + group * TOKENS * STAGING_PITCH;
  }
  DEVICE u32 filled() const { return staging(GROUPS) + stage * 16; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

DEVICE Tile load_tile(const Problem& p, int index) {
  if (!p.tiles) return {p.choices.local(p.choices.id(index)), index, 1, 0};
  const int4 tile = load(p.tiles + index);
  return {tile.x, tile.y, tile.z, 0};
}

DEVICE int pair_at(const Problem& p, int position) { return p.tiles ? load(p.sorted + position) : position; }

// Calls work(tile, first slab) for this block's items. Neighbouring blocks share a tile, so L2 serves its tokens.
template <class Work>
DEVICE void for_each_item(const Problem& p, Work work) {
  const u32 per_tile = (p.slabs + SLABS - 1) / SLABS;
  // The table has room for a tile for each block, so this need not wait for the count.
  Tile next = load_tile(p, blockIdx.x / per_tile);
  const u32 items = (p.tiles ? load(p.tile_count) : p.pairs) * per_tile;
  for (u32 item = blockIdx.x; item < items; item += gridDim.x) {
    const Tile tile = next;
    if (item + gridDim.x < items) next = load_tile(p, (item + gridDim.x) / per_tile);
    if (tile.expert >= 0) work(tile, int(item % per_tile) * SLABS);
  }
}

DEVICE void stream_weights(const Problem& p, Ring ring) {
  for_each_item(p, [&](Tile tile, int first_slab) {
    const int slabs = min(SLABS, p.slabs - first_slab);
    const u8* first = p.weights + (u64(tile.expert) * p.slabs + first_slab) * p.chunks * CHUNK_BYTES;
    for (int chunk = 0; chunk < p.chunks; chunk += CHUNKS, ring.advance()) {
      const u32 bytes = min(CHUNKS, p.chunks - chunk) * CHUNK_BYTES;
      barrier_wait(ring.emptied(), ring.parity ^ 1);
      barrier_arrive_expecting(ring.filled(), slabs * bytes);
      for (int slab = 0; slab < slabs; ++slab)
        bulk_load(ring.weights(slab), first + (slab * p.chunks + chunk) * CHUNK_BYTES, bytes, ring.filled());
    }
  });
}

DEVICE void gather_tokens(const Problem& p, Ring ring, int thread) {
  const int row = thread / 8, piece = thread % 8;
  const u32 place = row * 128 + (piece ^ row) * 16;
  wait_for_previous_kernel();
  for_each_item(p, [&](Tile tile, int) {
    u32 sources[TOKENS / 8];  // in pieces of 16 bytes
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) sources[i] = row + 8 * i < tile.count ? pair_at(p, tile.start + row + 8 * i) : 0;
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i)
      sources[i] = (ACTIVATION == NONE ? sources[i] : sources[i] / p.pairs_per_row) * p.chunks * 8 + piece;
    for (int chunk = 0; chunk < p.chunks; chunk += CHUNKS, ring.advance()) {
      barrier_wait(ring.emptied(), ring.parity ^ 1);
#pragma unroll 1
      for (int c = 0; c < min(CHUNKS, p.chunks - chunk); ++c) {
        const int4* columns = reinterpret_cast<const int4*>(p.input) + (chunk + c) * 8;
#pragma unroll
        for (int i = 0; i < TOKENS / 8; ++i)
          if (row + 8 * i < tile.count)
            copy_16_bytes(ring.tokens() + c * TOKEN_CHUNK_BYTES + i * 1024 + place, columns + sources[i]);
      }
      barrier_arrive_after_copies(ring.filled());
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Eight weights times their two rows' block scales, exactly, as wgmma's operand. layout.py places the bits.
DEVICE void unpack(u32 (&operand)[4], u32 word, u32 scale_bits) {
  constexpr u32 VALUE = 0x81C081C0;
  const u32 scales = masked_or(scale_bits, 0x0FF00FF0, 0x70007000);
  const u32 scattered = masked_or(word << 1, 0x80008000, masked_or(word >> 5, 0x01000100, word >> 4 & 0x00C000C0));
  operand[0] = scale_bf16<false>(word & VALUE, scales);
  operand[1] = scale_bf16<true>(word << 3 & VALUE, scales);
  operand[2] = scale_bf16<false>(word << 6 & VALUE, scales);
  operand[3] = scale_bf16<true>(scattered, scales);
}

using Sums = float[GROUP_SLABS][TOKENS / 2];

// Multiplies the first COUNT chunks of a stage. One half of a chunk is unpacked while the tensor cores have the other.
template <int WIDTH, int COUNT>
DEVICE void multiply_chunks(Sums& sums, u32 weights, u32 tokens, int thread) {
  const u64 rows = swizzled_rows(tokens);
#pragma unroll
  for (int c = 0; c < COUNT; ++c) {
    u32 words[GROUP_SLABS][4], scales[GROUP_SLABS][2];
#pragma unroll
    for (int slab = 0; slab < GROUP_SLABS; ++slab) {
      const u32 from = weights + (slab * CHUNKS + c) * CHUNK_BYTES;
      load_shared(words[slab], from + thread * 16);
      load_shared(scales[slab], from + CHUNK_VALUE_BYTES + thread / 4 * 8);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 operands[GROUP_SLABS][2][4];
#pragma unroll
      for (int slab = 0; slab < GROUP_SLABS; ++slab) {
        unpack(operands[slab][0], words[slab][2 * half], scales[slab][half] << 4);
        unpack(operands[slab][1], words[slab][2 * half + 1], scales[slab][half] >> 4);
      }
      mma_begin();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const int offset = c * TOKEN_CHUNK_BYTES + (2 * half + step) * 32;
#pragma unroll
        for (int slab = 0; slab < GROUP_SLABS; ++slab) mma<WIDTH>(sums[slab], operands[slab][step], rows + offset / 16);
      }
      mma_commit();
      mma_wait<1>();
    }
  }
  // ptxas keeps an operand that is in flight across a branch alive everywhere, and then serialises every wgmma.
  mma_wait<0>();
}

// Multiplies at the narrowest width that holds the tokens.
template <int WIDTH>
DEVICE void accumulate(Sums& sums, int tokens, int chunks, Ring& ring, int group, int thread) {
  if constexpr (WIDTH > WIDTH_STEP) {
    if (tokens <= WIDTH - WIDTH_STEP) return accumulate<WIDTH - WIDTH_STEP>(sums, tokens, chunks, ring, group, thread);
  }
  auto release = [&] {
    if (thread % 32 == 0) barrier_arrive(ring.emptied());
    ring.advance();
  };
#pragma unroll 1
  for (; chunks >= CHUNKS; chunks -= CHUNKS) {
    barrier_wait(ring.filled(), ring.parity);
    multiply_chunks<WIDTH, CHUNKS>(sums, ring.weights(group * GROUP_SLABS), ring.tokens(), thread);
    release();
  }
  if (CHUNKS > 1 && chunks > 0) {
    barrier_wait(ring.filled(), ring.parity);
#pragma unroll 1
    for (int c = 0; c < chunks; ++c)
      multiply_chunks<WIDTH, 1>(sums, ring.weights(group * GROUP_SLABS) + c * CHUNK_BYTES,
                                ring.tokens() + c * TOKEN_CHUNK_BYTES, thread);
    release();
  }
}

DEVICE float activate(float x) {
  if (ACTIVATION == NONE) return x;
  // Written so that a NaN stays one.
  if (ACTIVATION == RELU2) return x < 0.f ? 0.f : x * x;
  // GELU's 0.5 * (1 + tanh(u)) is the sigmoid of 2u.
  const float logit = ACTIVATION == SILU ? x : x * (1.5957691216f + 0.0713548163f * x * x);
  return __fdividef(x, 1.f + __expf(-logit));
}

// Leaves an item's result in the staging area, token by token.
DEVICE void multiply(const Problem& p, Tile tile, float scale, Ring& ring, int group, int thread) {
  Sums sums;
#pragma unroll
  for (int i = 0; i < GROUP_SLABS * TOKENS / 2; ++i) pin(sums[i / (TOKENS / 2)][i % (TOKENS / 2)] = 0.f);
  accumulate<TOKENS>(sums, tile.count, p.chunks, ring, group, thread);
#pragma unroll
  for (int i = 0; i < GROUP_SLABS * TOKENS / 2; ++i) pin(sums[i / (TOKENS / 2)][i % (TOKENS / 2)]);

  wait_until_stores_are_read();
  sync_warpgroup<GROUPS>(group);
  const u32 corner = ring.staging(group) + thread % 8 * STAGING_PITCH + thread / 32 * (SLAB_OUTPUT_BYTES / 4);
#pragma unroll
  for (int eight = 0; eight < TOKENS / 8; ++eight) {
    if (eight * 8 % WIDTH_STEP == 0 && eight * 8 >= tile.count) break;
#pragma unroll
    for (int slab = 0; slab < GROUP_SLABS; ++slab) {
      // Two tokens of one row, then of the row eight below: in a gated slab, a gate and its up.
      const float* s = sums[slab] + 4 * eight;
      const float a = activate(s[0] * scale), b = activate(s[1] * scale), c = s[2] * scale, d = s[3] * scale;
      const u32 to = corner + eight * 8 * STAGING_PITCH + slab * SLAB_OUTPUT_BYTES;
      if (GATED)
        store_transposed(to, pack_bf16(a * c, b * d));
      else
        store_transposed(to + (thread & 8) * 2, pack_bf16(a, b), pack_bf16(activate(c), activate(d)));
    }
  }
}

DEVICE void consume(const Problem& p, Ring ring, int group, int thread) {
  constexpr int ROWS = (TOKENS + 127) / 128;
  for_each_item(p, [&](Tile tile, int first_slab) {
    // The same in every thread; the shuffle tells the compiler so.
    tile.count = __shfl_sync(~0u, tile.count, 0);
    int pairs[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) pairs[i] = thread + 128 * i < tile.count ? pair_at(p, tile.start + thread + 128 * i) : -1;
    multiply(p, tile, p.global_scales[tile.expert], ring, group, thread);
    fence_async();
    sync_warpgroup<GROUPS>(group);

    // Slabs past the last were multiplied with whatever the buffer held, and are dropped here.
    const int slab = first_slab + group * GROUP_SLABS, slabs = min(GROUP_SLABS, p.slabs - slab);
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      if (pairs[i] >= 0 && slabs > 0)
        bulk_store(p.output + (u64(pairs[i]) * p.slabs + slab) * SLAB_OUTPUT_BYTES,
                   ring.staging(group) + (thread + 128 * i) * STAGING_PITCH, slabs * SLAB_OUTPUT_BYTES);
  });
  wait_until_stores_are_done();
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), BLOCKS_PER_SM)
matmul(const int* ids, const int* expert_map, int id_stride, int global_experts, const u8* input, const u8* weights,
       const float* global_scales, u8* output, const int* sorted, const int4* tiles, const int* tile_count, int pairs,
       int pairs_per_row, int slabs, int chunks) {
  const Problem p{input, weights, global_scales, output, {ids, expert_map, id_stride, global_experts},
                  sorted, tiles, tile_count, pairs, pairs_per_row, slabs, chunks};
  extern __shared__ u8 memory[];
  Ring ring{(u32(__cvta_generic_to_shared(memory)) + 1023) & ~1023u};
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    barrier_init(own.filled(), 1 + GATHER_THREADS);
    barrier_init(own.emptied(), 4 * GROUPS);
    fence_async();
  }
  __syncthreads();
  // The down projection starts only after this wait, so it may read the routing and stream weights at once.
  if (ACTIVATION != NONE) wait_for_previous_kernel();
  let_next_kernel_start();

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
  if (group == GROUPS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (thread < GATHER_THREADS) gather_tokens(p, ring, thread);
    else if (thread == GATHER_THREADS) stream_weights(p, ring);
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLIER_REGISTERS));
    consume(p, ring, group, thread);
  }
}
