// Grouped GEMM for one MoE projection: output[pair] = activation(weights[expert of pair] x input[pair / pairs_per_row]).
//
// A persistent kernel with a static schedule of work items (see gemm_mainloop.cuh). In FP8 the input comes from
// fp8_quantize.cu. Its scales are applied here if an activation follows, and otherwise in moe_sum.cu.

#include "moe/gemm_mainloop.cuh"

constexpr int SLAB_OUTPUT_BYTES = slab_output_bytes(ACTIVATION);
constexpr bool SCALES_TOKENS = FP8 && ACTIVATION != NONE;
// Only the widest tiles need more registers than an even split gives them.
constexpr bool MOVES_REGISTERS = BLOCKS_PER_SM == 1 && (GROUPS == 2 || (GROUPS == 3 && GROUP_SLABS * TOKENS > 160));
constexpr int LOADER_REGISTERS = 56, MULTIPLIER_REGISTERS = GROUPS == 2 ? 224 : 152;

struct Problem : Projection {
  const int* input_scales;
  const int* sorted_pairs;
  const int4* tiles;
  const int* tile_count;
  int pairs_per_row;
};

DEVICE Tile load_tile(const Problem& p, int index) {
  const int4 tile = load(p.tiles + index);
  return {tile.x, tile.y, tile.z, 0};
}

DEVICE int pair_at(const Problem& p, int position) { return load(p.sorted_pairs + position); }

// Calls work(tile, first slab) for this block's items. Adjacent blocks share a tile, so L2 serves its tokens.
template <class Work>
DEVICE void for_each_item(const Problem& p, Work work) {
  const u32 per_tile = p.items_per_tile();
  // The table has room for a tile for each block, so this need not wait for the count.
  Tile next = load_tile(p, blockIdx.x / per_tile);
  const u32 items = load(p.tile_count) * per_tile;
  for (u32 item = blockIdx.x; item < items; item += gridDim.x) {
    const Tile tile = next;
    if (item + gridDim.x < items) next = load_tile(p, (item + gridDim.x) / per_tile);
    work(tile, int(item % per_tile) * SLABS);
  }
}

DEVICE void gather(const Problem& p, Ring ring, int thread) {
  wait_for_previous_kernel();
  for_each_item(p, [&](Tile tile, int) {
    Sources sources;
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) sources[i] = pair_at(p, tile.start + gathered_token(i, tile.count, thread));
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) sources[i] = ACTIVATION == NONE ? sources[i] : sources[i] / p.pairs_per_row;
    gather_tokens(p, sources, tile.count, ring, thread);
  });
  wait_for_own_copies();
}

DEVICE void consume(const Problem& p, Ring ring, int group, int thread) {
  constexpr int ROWS = (TOKENS + 127) / 128;
  // A token's scale is kept in the padding of its staged row.
  auto scale_at = [&](int token) { return ring.staging(group) + (token + 1) * STAGING_PITCH - 16; };
  for_each_item(p, [&](Tile tile, int first_slab) {
    // The shuffle tells the compiler that this is warp-uniform.
    tile.count = __shfl_sync(~0u, tile.count, 0);
    const float scale = p.global_scales[tile.expert] / (FP8 ? FP8_SCALE : 1.f);
    int pairs[ROWS], token_scales[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) pairs[i] = thread + 128 * i < tile.count ? pair_at(p, tile.start + thread + 128 * i) : -1;
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      token_scales[i] = SCALES_TOKENS && pairs[i] >= 0 ? load(p.input_scales + pairs[i] / p.pairs_per_row) : 0;
    Sums sums;
    multiply(sums, tile.count, p.chunks, ring, group, thread);

    wait_until_stores_are_read();
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      if (SCALES_TOKENS && thread + 128 * i < TOKENS)
        store_shared(scale_at(thread + 128 * i), scale * __int_as_float(token_scales[i]));
    sync_warpgroup<GROUPS>(group);
    stage_results<ACTIVATION>(sums, tile.count, ring.staging(group), thread,
                              [&](int token) { return SCALES_TOKENS ? __uint_as_float(load_shared(scale_at(token))) : scale; });
    fence_async();
    sync_warpgroup<GROUPS>(group);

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
moe_gemm(In<AnyOf<bf16, u8>, u8> input, In<u8> weights, In<float> global_scales, Out<bf16, u8> output, int slabs,
         int chunks, Optional<In<float, int>> input_scales, In<int> sorted_pairs, In<int, int4> tiles, In<int> counts,
         int pairs_per_row) {
  const Problem p{{input, weights, global_scales, output, slabs, chunks}, input_scales, sorted_pairs, tiles, counts,
                  pairs_per_row};
  Ring ring = make_ring();
  __syncthreads();
  // The down projection starts only after this wait, so it may read the routing and stream weights at once.
  if (ACTIVATION != NONE) wait_for_previous_kernel();
  let_next_kernel_start();

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
  if (group == GROUPS) {
    if (MOVES_REGISTERS) release_registers<LOADER_REGISTERS>();
    if (thread < GATHER_THREADS) gather(p, ring, thread);
    else if (thread == GATHER_THREADS)
      for_each_item(p, [&](Tile tile, int first_slab) { stream_weights(p, tile.expert, first_slab, ring); });
  } else {
    if (MOVES_REGISTERS) acquire_registers<MULTIPLIER_REGISTERS>();
    consume(p, ring, group, thread);
  }
}
