// The router's top-k ids, and the tile table that moe_sort.cu builds from them.

// A range of one expert's pairs in the sorted list. A pair is token * top_k + choice.
struct __align__(16) Tile {
  int expert, start, count;
  int finished;  // items of the up projection, counted by moe_gemm_fused.cu
};
struct Counts {
  int tiles;
  int claimed;  // work items, counted by moe_gemm_fused.cu
};

// `stride` is 2 for 64-bit ids, of which only the low words are read.
struct TopkIds {
  const int *ids, *expert_map;
  int stride, global_experts;

  DEVICE int id(int pair) const { return load(ids + pair * stride); }
  // The expert's index on this rank, or -1.
  DEVICE int local(int id) const {
    if (u32(id) >= u32(global_experts)) return -1;
    return expert_map ? expert_map[id] : id;
  }
};
