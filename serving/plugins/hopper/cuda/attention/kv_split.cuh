// The split-KV work list. split_kv_plan.cu writes it once per step; decode_attention.cu and split_kv_combine.cu read it.

constexpr int KV_TILE = 16;

// A range of the cached tokens that one row of the batch attends to. A request of -1 marks an unused split.
struct __align__(16) KvSplit {
  int row;  // bitwise complemented if the row has more than one split
  int request, begin, end;
};
struct __align__(8) RowSplits {
  int first, count;
};
