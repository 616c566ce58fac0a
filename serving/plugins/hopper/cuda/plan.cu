// Cuts what each row of a batch attends to into spans of about one length, so that a long context fills the GPU.
//
// It is right for any causal batch, since a CUDA graph may be replayed on another than it was captured with.
// There are at most `rows + wanted` spans. A `window` of 0 is none.

#include "spans.cuh"

constexpr int THREADS = 1024, FEWEST_TILES = 2;

// The last of `count` ascending values that is at most `limit`.
template <class Value>
DEVICE int last_up_to(int limit, int count, Value value) {
  int low = 0;
  for (int high = count; high - low > 1;) (value((low + high) / 2) <= limit ? low : high) = (low + high) / 2;
  return low;
}

// Up to and with this thread's value.
DEVICE int running_sum(int value, int (&warps)[32], int& total) {
  const int lane = threadIdx.x % 32;
  for (int step = 1; step < 32; step *= 2) value += __shfl_up_sync(~0u, value, step) * (lane >= step);
  if (lane == 31) warps[threadIdx.x / 32] = value;
  __syncthreads();
  total = __reduce_add_sync(~0u, warps[lane]);
  return value + __reduce_add_sync(~0u, lane < threadIdx.x / 32 ? warps[lane] : 0);
}

DEVICE int tiles_of(const Span& span) { return (span.end + TILE - 1) / TILE - span.begin / TILE; }

extern "C" __global__ void __launch_bounds__(THREADS)
plan(const int* starts, const int* lengths, int requests, int rows, int window, int wanted, Span* spans,
     RowSpans* row_spans) {
  __shared__ Span wholes[THREADS];
  __shared__ RowSpans shares[THREADS];
  __shared__ int warps[2][32];
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int row = threadIdx.x;
  Span whole{row, 0, 0, 0};
  if (row < rows && row < load(starts + requests)) {
    whole.request = last_up_to(row, requests, [&](int at) { return load(starts + at); });
    whole.end = max(load(lengths + whole.request) - (load(starts + whole.request + 1) - 1 - row), 0);
    whole.begin = window ? max(whole.end - window, 0) : 0;
  }
  int tiles, used;
  running_sum(tiles_of(whole), warps[0], tiles);
  const int count = row < rows ? max(tiles_of(whole) / max((tiles + wanted - 1) / wanted, FEWEST_TILES), 1) : 0;
  wholes[row] = whole;
  shares[row] = {running_sum(count, warps[1], used) - count, count};
  if (row < rows) row_spans[row] = shares[row];
  __syncthreads();

  for (int at = threadIdx.x; at < rows + wanted; at += THREADS) {
    const int owner = last_up_to(at, rows, [&](int each) { return shares[each].first; });
    const int first = shares[owner].first, parts = shares[owner].count;
    const Span all = wholes[owner];
    const auto cut = [&](int part) { return (all.begin / TILE + tiles_of(all) * part / parts) * TILE; };
    spans[at] = {parts > 1 ? ~owner : owner, at < used ? all.request : -1, max(cut(at - first), all.begin),
                 min(cut(at - first + 1), all.end)};
  }
}
