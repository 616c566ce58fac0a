// Grouped GEMMs for the up and the down projection in one persistent kernel, for memory-bound batches.
//
// Blocks claim work items (see gemm_mainloop.cuh) from an atomic counter: first all up items, then all down items. Weights
// keep streaming between the two, and only the token gather of a down item waits for its tile's up items. Those were
// claimed earlier, by blocks that are running, so this cannot deadlock however few blocks fit on the GPU.

#include "moe/gemm_mainloop.cuh"

constexpr int SLOTS = 4, READING_WARPS = 4 * GROUPS + 3;
constexpr int QUEUE_AT = BARRIERS_AT + STAGES * 16, HANDOVER_AT = QUEUE_AT + SLOTS * 48;
static_assert(!FP8 && TOKENS <= 64 && STAGING_PITCH >= GROUP_SLABS * slab_output_bytes(NONE) + 16);
static_assert(1024 + HANDOVER_AT + 16 <= SHARED_BYTES);

struct Problem {
  Projection up, down;
  const int* sorted_pairs;
  Tile* tiles;
  Counts* counts;
  int top_k;
};

// An item with no tokens marks the end of the work.
struct Item {
  u32 expert, start, tokens, first_slab, tile, down;
};

// Passes items from the scheduling thread to the block's other warps.
struct Queue {
  u32 base, position = 0;

  DEVICE u32 slot() const { return base + QUEUE_AT + position % SLOTS * 48; }
  DEVICE u32 posted() const { return slot() + 32; }
  DEVICE u32 taken() const { return slot() + 40; }
  DEVICE u32 parity() const { return position / SLOTS % 2; }

  DEVICE void post(const Item& item) {
    barrier_wait(taken(), parity() ^ 1);
    store_shared(slot(), {item.expert, item.start, item.tokens, item.first_slab});
    store_shared(slot() + 16, {item.tile, item.down, 0, 0});
    barrier_arrive(posted());
    ++position;
  }
  // Called by a whole warp.
  DEVICE bool take(Item& item) {
    barrier_wait(posted(), parity());
    u32 a[4], b[2];
    load_shared(a, slot());
    load_shared(b, slot() + 16);
    // The shuffles tell the compiler that these are warp-uniform.
    item = {a[0], a[1], __shfl_sync(~0u, a[2], 0), a[3], b[0], __shfl_sync(~0u, b[1], 0)};
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(taken());
    ++position;
    return item.tokens;
  }
};

// Barriers that pass the staging area between the MMA warps and the storing warp.
DEVICE u32 staged(const Ring& ring) { return ring.base + HANDOVER_AT; }
DEVICE u32 stored(const Ring& ring) { return staged(ring) + 8; }

DEVICE void schedule_and_stream(const Problem& p, Ring ring, Queue queue) {
  const u32 tiles = load(&p.counts->tiles), up_items = tiles * p.up.items_per_tile();
  for (;;) {
    const u32 claimed = atomicAdd(&p.counts->claimed, 1);
    const bool down = claimed >= up_items;
    const Projection projection = down ? p.down : p.up;
    const u32 number = down ? claimed - up_items : claimed, index = number / projection.items_per_tile();
    if (index >= tiles) return queue.post({});
    const int4 tile = load(reinterpret_cast<const int4*>(p.tiles + index));
    const u32 first_slab = number % projection.items_per_tile() * SLABS;
    queue.post({u32(tile.x), u32(tile.y), u32(tile.z), first_slab, index, down});
    stream_weights(projection, tile.x, first_slab, ring);
  }
}

DEVICE void gather(const Problem& p, Ring ring, Queue queue, int thread) {
  for (Item item; queue.take(item);) {
    Sources sources;
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) sources[i] = load(p.sorted_pairs + item.start + gathered_token(i, item.tokens, thread));
    if (item.down) wait_until_counted(&p.tiles[item.tile].finished, p.up.items_per_tile());
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) sources[i] = item.down ? sources[i] : sources[i] / p.top_k;
    gather_tokens(item.down ? Projection(p.down) : Projection(p.up), sources, item.tokens, ring, thread);
  }
  wait_for_own_copies();
}

DEVICE void consume(const Problem& p, Ring ring, Queue queue, int group, int thread) {
  for (Item item; queue.take(item);) {
    const float scale = (item.down ? p.down.global_scales : p.up.global_scales)[item.expert];
    Sums sums;
    multiply(sums, item.tokens, item.down ? p.down.chunks : p.up.chunks, ring, group, thread);
    barrier_wait(stored(ring), queue.position % 2);
    if (item.down) stage_results<NONE>(sums, item.tokens, ring.staging(group), thread, [&](int) { return scale; });
    else stage_results<ACTIVATION>(sums, item.tokens, ring.staging(group), thread, [&](int) { return scale; });
    barrier_arrive(staged(ring));
  }
}

template <Activation KIND>
DEVICE void store_item(const Projection& p, const Item& item, const int (&pairs)[2], const Ring& ring, int lane) {
  constexpr int SLAB_PIECES = slab_output_bytes(KIND) / 16, GROUP_PIECES = GROUP_SLABS * SLAB_PIECES;
  constexpr int PIECES = GROUPS * GROUP_PIECES;
  for (int first = 0; first < item.tokens * PIECES; first += 32) {
    const int token = (first + lane) / PIECES, piece = (first + lane) % PIECES;
    // Thirty-two tokens are a whole number of rounds, so all lanes choose alike.
    const int pair = __shfl_sync(~0u, TOKENS <= 32 || first < 32 * PIECES ? pairs[0] : pairs[1], token % 32);
    if (token >= item.tokens || item.first_slab + piece / SLAB_PIECES >= p.slabs) continue;
    u32 v[4];
    load_shared(v, ring.staging(piece / GROUP_PIECES) + token * STAGING_PITCH + piece % GROUP_PIECES * 16);
    reinterpret_cast<uint4*>(p.output)[(u64(pair) * p.slabs + item.first_slab) * SLAB_PIECES + piece] = {v[0], v[1], v[2], v[3]};
  }
}

DEVICE void store(const Problem& p, Ring ring, Queue queue, int lane) {
  for (Item item; queue.take(item);) {
    int pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) pairs[i] = lane + 32 * i < item.tokens ? load(p.sorted_pairs + item.start + lane + 32 * i) : 0;
    barrier_wait(staged(ring), (queue.position - 1) % 2);
    if (item.down) store_item<NONE>(p.down, item, pairs, ring, lane);
    else store_item<ACTIVATION>(p.up, item, pairs, ring, lane);
    barrier_arrive(stored(ring));
    __syncwarp();
    if (!item.down && lane == 0) count_after_writes(&p.tiles[item.tile].finished);
  }
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), BLOCKS_PER_SM)
moe_gemm_fused(In<bf16, u8> hidden, In<u8> up_weights, In<float> up_global_scales, Out<bf16, u8> activated,
               int up_slabs, int up_chunks, In<u8> down_weights, In<float> down_global_scales, Out<bf16, u8> output,
               int down_slabs, int down_chunks, In<int> sorted_pairs, Out<int, Tile> tiles, Out<int, Counts> counts,
               int top_k) {
  const Problem p{{hidden, up_weights, up_global_scales, activated, up_slabs, up_chunks},
                  {activated, down_weights, down_global_scales, output, down_slabs, down_chunks},
                  sorted_pairs, tiles, counts, top_k};
  const Ring ring = make_ring();
  if (threadIdx.x < SLOTS) {
    const Queue own{ring.base, threadIdx.x};
    barrier_init(own.posted(), 1);
    barrier_init(own.taken(), READING_WARPS);
  } else if (threadIdx.x == SLOTS) {
    barrier_init(staged(ring), 128 * GROUPS);
    barrier_init(stored(ring), 32);
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Queue queue{ring.base};
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
  if (group < GROUPS) consume(p, ring, queue, group, thread);
  else if (thread < GATHER_THREADS) gather(p, ring, queue, thread);
  else if (thread == GATHER_THREADS) schedule_and_stream(p, ring, queue);
  else if (thread >= 96) store(p, ring, queue, thread % 32);
}
