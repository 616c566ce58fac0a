// The split-KV work list. split_kv_plan.cu writes it once per step; decode_attention.cu and split_kv_combine.cu read it.

constexpr int KV_TILE = 16;

// A range of the cached tokens that adjacent rows of one request attend to. A request of -1 marks an unused split.
struct __align__(16) KvSplit {
  int row;  // the first, bitwise complemented if the rows have more than one split
  int request, begin, end;
  int rows, context_end;  // the last row attends to tokens below `context_end`
};
// A row's first partial result, and how many it has.
struct __align__(8) RowSplits {
  int first, count;
};
