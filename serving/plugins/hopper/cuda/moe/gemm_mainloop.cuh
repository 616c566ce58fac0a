// The main loop of the grouped GEMMs. A work item is a tile of one expert's tokens times SLABS slabs of 64 weight rows.
//
// The weights are wgmma's register operand, dequantized from FP4 on the way, and the tokens its shared-memory operand.
// So a tile can be as narrow as eight tokens, and one weight layout (see ops/moe/weights.py) serves every batch size.
//
// Warps are specialized: one loads weights by TMA, two gather tokens, and GROUPS warpgroups run the MMAs. They share a ring
// of STAGES buffers of CHUNKS x 64 columns. ops/moe/tiling.py sets every size, and defines `mma<WIDTH>` for each multiple
// of WIDTH_STEP.

#include "common/activation.cuh"
#include "moe/nvfp4_dequant.cuh"
#include "moe/routing.cuh"

constexpr int SLABS = GROUPS * GROUP_SLABS;
constexpr int GATHER_THREADS = 64;
// A line is 128 bytes of each token.
constexpr int LINE_CHUNKS = FP8 ? 2 : 1, LINE_BYTES = TOKENS * 128, CHUNK_PIECES = 8 / LINE_CHUNKS;
__host__ __device__ constexpr int slab_output_bytes(Activation activation) { return gated(activation) ? 64 : 128; }

static_assert(TOKENS % WIDTH_STEP == 0 && WIDTH_STEP % 8 == 0 && TOKENS <= 256, "wgmma has no such width");
static_assert(CHUNKS % LINE_CHUNKS == 0 && TOKEN_STAGE_BYTES == CHUNKS / LINE_CHUNKS * LINE_BYTES);
static_assert(WEIGHT_STAGE_BYTES == SLABS * CHUNKS * CHUNK_BYTES);
static_assert(STAGING_PITCH >= GROUP_SLABS * slab_output_bytes(ACTIVATION) + 16 && STAGING_PITCH % 32 == 16);
static_assert(STAGES >= 2 && 1024 + BARRIERS_AT + STAGES * 16 <= SHARED_BYTES && SHARED_BYTES <= 227 * 1024);

struct Projection {
  const u8 *input, *weights;
  const float* global_scales;
  u8* output;
  int slabs, chunks;

  DEVICE int items_per_tile() const { return (slabs + SLABS - 1) / SLABS; }
};

// Addresses in shared memory, and one warp role's position in the ring.
struct Ring {
  u32 base, stage = 0, parity = 0;

  DEVICE u32 tokens() const { return base + stage * TOKEN_STAGE_BYTES; }
  DEVICE u32 weights(int slab) const {
    return base + STAGES * TOKEN_STAGE_BYTES + stage * WEIGHT_STAGE_BYTES + slab * CHUNKS * CHUNK_BYTES;
  }
  DEVICE u32 staging(int group) const { return base + STAGING_AT + group * TOKENS * STAGING_PITCH; }
  DEVICE u32 filled() const { return base + BARRIERS_AT + stage * 16; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// The block must synchronise before it uses the ring.
DEVICE Ring make_ring() {
  extern __shared__ u8 memory[];
  const Ring ring{(u32(__cvta_generic_to_shared(memory)) + 1023) & ~1023u};
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    barrier_init(own.filled(), 1 + GATHER_THREADS);
    barrier_init(own.emptied(), 4 * GROUPS);
    fence_async();
  }
  return ring;
}

DEVICE void stream_weights(const Projection& p, int expert, int first_slab, Ring& ring) {
  const int slabs = min(SLABS, p.slabs - first_slab);
  const u8* first = p.weights + (u64(expert) * p.slabs + first_slab) * p.chunks * CHUNK_BYTES;
  for (int chunk = 0; chunk < p.chunks; chunk += CHUNKS, ring.advance()) {
    const u32 bytes = min(CHUNKS, p.chunks - chunk) * CHUNK_BYTES;
    barrier_wait(ring.emptied(), ring.parity ^ 1);
    barrier_arrive_expecting(ring.filled(), slabs * bytes);
    for (int slab = 0; slab < slabs; ++slab)
      bulk_load(ring.weights(slab), first + (slab * p.chunks + chunk) * CHUNK_BYTES, bytes, ring.filled());
  }
}

// The input rows from which a gathering thread copies 16 bytes: those of every eighth token.
using Sources = u32[TOKENS / 8];

// The token of source i. A wide tile repeats its last token, which is far faster than predicating each copy.
DEVICE int gathered_token(int i, int tokens, int thread) { return min(thread / 8 + 8 * i, tokens - 1); }

DEVICE void gather_tokens(const Projection& p, Sources& sources, int tokens, Ring& ring, int thread) {
  const int row = thread / 8, piece = thread % 8;
  const u32 place = row * 128 + (piece ^ row) * 16;
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) sources[i] = sources[i] * p.chunks * CHUNK_PIECES + piece;
  for (int chunk = 0; chunk < p.chunks; chunk += CHUNKS, ring.advance()) {
    barrier_wait(ring.emptied(), ring.parity ^ 1);
    // In FP8 the last line may be half full.
    const int chunks = min(CHUNKS, p.chunks - chunk) - piece / CHUNK_PIECES;
#pragma unroll 1
    for (int c = 0; c < chunks; c += LINE_CHUNKS) {
      const int4* columns = reinterpret_cast<const int4*>(p.input) + (chunk + c) * CHUNK_PIECES;
#pragma unroll
      for (int i = 0; i < TOKENS / 8; ++i) {
        if (TOKENS > 32 && i * 8 % WIDTH_STEP == 0 && i * 8 >= tokens) break;
        if (TOKENS > 32 || row + 8 * i < tokens)
          copy_16_bytes(ring.tokens() + c / LINE_CHUNKS * LINE_BYTES + i * 1024 + place, columns, sources[i]);
      }
    }
    barrier_arrive_after_copies(ring.filled());
  }
}

using Sums = float[GROUP_SLABS][TOKENS / 2];

DEVICE int place_of(int chunk) { return chunk / LINE_CHUNKS * LINE_BYTES + chunk % LINE_CHUNKS * 64; }

// Multiplies the first COUNT chunks of a stage. One half of a chunk is dequantized while the tensor cores have the other.
template <int WIDTH, int COUNT>
DEVICE void multiply_chunks(Sums& sums, u32 weights, u32 tokens, int thread) {
  constexpr int STEPS = FP8 ? 1 : 2;  // in half a chunk, each of 32 bytes of a token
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
        const u32 even = words[slab][2 * half], odd = words[slab][2 * half + 1], scale_bytes = scales[slab][half];
        u32(&first)[4] = operands[slab][0];
        if (FP8) {
          dequant_to_fp8<false>(first[0], first[1], even, scale_bytes);
          dequant_to_fp8<true>(first[2], first[3], odd, scale_bytes);
        } else {
          dequant_to_bf16<false>(first, even, scale_bytes);
          dequant_to_bf16<true>(operands[slab][1], odd, scale_bytes);
        }
      }
      mma_begin();
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const int offset = place_of(c) + (STEPS * half + step) * 32;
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
      multiply_chunks<WIDTH, 1>(sums, ring.weights(group * GROUP_SLABS) + c * CHUNK_BYTES, ring.tokens() + place_of(c),
                                thread);
    release();
  }
}

// Slabs past the last are multiplied with whatever the buffer holds, and the epilogue drops them.
DEVICE void multiply(Sums& sums, int tokens, int chunks, Ring& ring, int group, int thread) {
#pragma unroll
  for (int i = 0; i < GROUP_SLABS * TOKENS / 2; ++i) pin(sums[i / (TOKENS / 2)][i % (TOKENS / 2)] = 0.f);
  accumulate<TOKENS>(sums, tokens, chunks, ring, group, thread);
#pragma unroll
  for (int i = 0; i < GROUP_SLABS * TOKENS / 2; ++i) pin(sums[i / (TOKENS / 2)][i % (TOKENS / 2)]);
}

// Epilogue: writes a warpgroup's activated results to its staging area, by token. scale_of(token) scales its sums.
template <Activation KIND, class Scale>
DEVICE void stage_results(const Sums& sums, int tokens, u32 staging, int thread, Scale scale_of) {
  constexpr int SLAB_BYTES = slab_output_bytes(KIND);
  const u32 corner = staging + thread % 8 * STAGING_PITCH + thread / 32 * (SLAB_BYTES / 4);
#pragma unroll
  for (int fragment = 0; fragment < TOKENS / 8; ++fragment) {
    if (fragment * 8 % WIDTH_STEP == 0 && fragment * 8 >= tokens) break;
    const float even = scale_of(fragment * 8 + thread % 4 * 2), odd = scale_of(fragment * 8 + thread % 4 * 2 + 1);
#pragma unroll
    for (int slab = 0; slab < GROUP_SLABS; ++slab) {
      // Two tokens of one row, then of the row eight below: in a gated slab, a gate and its up.
      const float* s = sums[slab] + 4 * fragment;
      const float a = activate<KIND, FP8>(s[0] * even), b = activate<KIND, FP8>(s[1] * odd), c = s[2] * even, d = s[3] * odd;
      const u32 to = corner + fragment * 8 * STAGING_PITCH + slab * SLAB_BYTES;
      if (gated(KIND))
        store_transposed(to, pack_bf16(a * c, b * d));
      else
        store_transposed(to + (thread & 8) * 2, pack_bf16(a, b), pack_bf16(activate<KIND>(c), activate<KIND>(d)));
    }
  }
}
