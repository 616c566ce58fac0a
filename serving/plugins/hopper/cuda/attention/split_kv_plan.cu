// Plans split-KV attention: cuts each row's context into splits of similar length, so that a long context fills the GPU.
//
// The plan is valid for any causal batch, since a CUDA graph may be replayed on a batch other than the captured one.
// Up to `pack` adjacent rows of a request share their splits, of which there are at most `rows + target_splits`.
// A `window` of 0 means no sliding window.

#include "attention/kv_split.cuh"

// With two tiles in a split, every row of a pack attends to some of it.
constexpr int THREADS = 1024, MIN_TILES = 2;

// The index of the last of `count` ascending values that is at most `limit`.
template <class Value>
DEVICE int last_up_to(int limit, int count, Value value) {
  int low = 0;
  for (int high = count; high - low > 1;) (value((low + high) / 2) <= limit ? low : high) = (low + high) / 2;
  return low;
}

// The block-wide prefix sum, including this thread's value.
DEVICE int inclusive_scan(int value, int (&warps)[32], int& total) {
  const int lane = threadIdx.x % 32;
  for (int step = 1; step < 32; step *= 2) value += __shfl_up_sync(~0u, value, step) * (lane >= step);
  if (lane == 31) warps[threadIdx.x / 32] = value;
  __syncthreads();
  total = __reduce_add_sync(~0u, warps[lane]);
  return value + __reduce_add_sync(~0u, lane < threadIdx.x / 32 ? warps[lane] : 0);
}

DEVICE int tiles_of(const KvSplit& split) { return (split.end + KV_TILE - 1) / KV_TILE - split.begin / KV_TILE; }

extern "C" __global__ void __launch_bounds__(THREADS)
split_kv_plan(In<int> query_start_loc, In<int> seq_lens, int requests, int rows, int window, int pack,
              int target_splits, Out<int, KvSplit> splits, Out<int, RowSplits> row_splits) {
  __shared__ KvSplit contexts[THREADS];
  __shared__ RowSplits ranges[THREADS];
  __shared__ int warps[2][32];
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int row = threadIdx.x;
  // The first row of a pack holds its context. The others have none, and their `member` is above 0.
  KvSplit context{row, 0, 0, 0, 1, 0};
  int member = 0;
  if (row < rows && row < load(query_start_loc + requests)) {
    context.request = last_up_to(row, requests, [&](int at) { return load(query_start_loc + at); });
    const int later_rows = load(query_start_loc + context.request + 1) - 1 - row;
    const int own_end = load(seq_lens + context.request) - later_rows;
    member = (row - load(query_start_loc + context.request)) % pack;
    context.rows = min(pack, min(later_rows + 1, rows - row));
    if (member == 0) {
      context.end = context.context_end = max(own_end + context.rows - 1, 0);
      context.begin = window ? max(own_end - window, 0) : 0;
    }
  }
  int tiles, used;
  inclusive_scan(tiles_of(context), warps[0], tiles);
  const int split_tiles = max((tiles + target_splits - 1) / target_splits, MIN_TILES);
  const int count = row < rows && member == 0 ? max(tiles_of(context) / split_tiles, 1) : 0;
  contexts[row] = context;
  ranges[row] = {inclusive_scan(count, warps[1], used) - count, count};
  __syncthreads();
  if (row < rows) row_splits[row] = {ranges[row - member].first * pack + member, ranges[row - member].count};

  for (int at = threadIdx.x; at < rows + target_splits; at += THREADS) {
    const int owner = last_up_to(at, rows, [&](int each) { return ranges[each].first; });
    const int first = ranges[owner].first, parts = max(ranges[owner].count, 1);
    const KvSplit all = contexts[owner];
    const auto cut = [&](int part) { return (all.begin / KV_TILE + tiles_of(all) * part / parts) * KV_TILE; };
    splits[at] = {parts > 1 ? ~owner : owner, at < used ? all.request : -1, max(cut(at - first), all.begin),
                  min(cut(at - first + 1), all.end), all.rows, all.context_end};
  }
}
