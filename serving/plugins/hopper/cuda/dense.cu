// A dense layer in Marlin's layout (see marlin_layout.py) times up to eight tokens.
//
// So few tokens leave only latency. A cluster of SPLIT blocks takes 64 rows, its warps share out the columns and ask for
// their weights all at once, and their sums meet in the cluster's shared memory, in a fixed order.
//
// Set by the compiler's caller: SPLIT, WARPS, and BATCH, the steps of 16 columns that a warp has in flight.

constexpr int TOKEN_PAIRS = 4, WORKERS = SPLIT * WARPS, OWNED_ROWS = 64 / SPLIT;

// Two FP4 values at bit SHIFT of each half, as BF16 times 2^-126. Multiplying copies their bits to both places.
template <int SHIFT>
DEVICE u32 values_at(u32 word) {
  return (word & 0x000F000F << SHIFT) * (0x1040 >> SHIFT) & 0x81C081C0;
}

// Two of Marlin's scales as BF16 times 2^119. The top bit is set in all but a zero, which so stays zero.
DEVICE u32 scales_of(u32 bytes) { return (bytes & 0x00FF00FF) * 16 + (bytes & 0x00800080) * 224; }

DEVICE void multiply(float (&sums)[4], u32 word, u32 scales, int left, int right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(scale_bf16<false>(values_at<0>(word), scales)), "r"(scale_bf16<true>(values_at<0>(word >> 8), scales)),
        "r"(scale_bf16<false>(values_at<4>(word), scales)), "r"(scale_bf16<true>(values_at<4>(word >> 8), scales)),
        "r"(left), "r"(right));
}

extern "C" __global__ void __cluster_dims__(SPLIT, 1, 1) __launch_bounds__(32 * WARPS)
dense(const int* input, const int4* words, const int2* scales, const float* global_scale, unsigned short* output,
      int tokens, int rows, int steps) {
  __shared__ float2 inbox[WORKERS][TOKEN_PAIRS][OWNED_ROWS];
  __shared__ u64 arrivals;
  const u32 filled = __cvta_generic_to_shared(&arrivals);
  const int pairs = (tokens + 1) / 2, worker = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  const float factor = *global_scale * 0x1p-112f;
  if (threadIdx.x == 0) {
    barrier_init(filled, 1);
    barrier_arrive_expecting(filled, WORKERS * pairs * OWNED_ROWS * sizeof(float2));
  }
  __syncwarp();
  publish_barriers();

  float sums[4][4] = {};
  for (int first = worker * BATCH; first < steps; first += WORKERS * BATCH) {
    int4 values[BATCH];
    int2 factors[BATCH];
    int left[BATCH], right[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u64 tile = min(first + i, steps - 1) * gridDim.y + blockIdx.y;
      values[i] = load(words + tile * 32 + lane);
      factors[i] = load(scales + tile * 8 + lane / 4);
    }
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const bool exists = lane / 4 < tokens && first + i < steps;
      const int* from = input + (lane / 4 * steps + first + i) * 8 + lane % 4;
      left[i] = exists ? load(from) : 0;
      right[i] = exists ? load(from + 4) : 0;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      multiply(sums[0], values[i].x, scales_of(factors[i].x), left[i], right[i]);
      multiply(sums[1], values[i].y, scales_of(factors[i].x >> 8), left[i], right[i]);
      multiply(sums[2], values[i].z, scales_of(factors[i].y), left[i], right[i]);
      multiply(sums[3], values[i].w, scales_of(factors[i].y >> 8), left[i], right[i]);
    }
  }

  wait_for_cluster();
  if (lane % 4 < pairs) {
#pragma unroll
    for (int row = 0; row < 64; row += 8) {
      const float* pair = sums[row / 16] + row % 16 / 4;
      const u32 to = __cvta_generic_to_shared(&inbox[worker][lane % 4][row % OWNED_ROWS + lane / 4]);
      send(row / OWNED_ROWS, to, filled, pair[0], pair[1]);
    }
  }

  for (int at = threadIdx.x; at < pairs * OWNED_ROWS; at += 32 * WARPS) {
    barrier_wait(filled, 0);
    const int pair = at / OWNED_ROWS, row = blockIdx.y * 64 + blockIdx.x * OWNED_ROWS + at % OWNED_ROWS;
    float2 total = {};
#pragma unroll
    for (int from = 0; from < WORKERS; ++from) {
      const float2 part = inbox[from][pair][at % OWNED_ROWS];
      total.x += part.x, total.y += part.y;
    }
    const u32 both = pack_bf16(total.x * factor, total.y * factor);
    if (row < rows) output[2 * pair * rows + row] = both;
    if (row < rows && 2 * pair + 1 < tokens) output[(2 * pair + 1) * rows + row] = both >> 16;
  }
}
