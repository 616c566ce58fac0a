// BF16 GEMVs with a matrix for each batch entry, such as an attention head. A block computes 16 rows for eight tokens.
//
// Its warps split K, and load all their weights before the PDL wait. A thread reads four adjacent values of each operand,
// which only reorders the sum, and with COLUMN_MAJOR weights also the rows.
//
// Compile-time parameters: COLUMNS, COLUMN_MAJOR, FLOAT_OUTPUT.

constexpr int WARPS = 4, STEPS = COLUMNS / 16 / WARPS;
static_assert(COLUMNS % (16 * WARPS) == 0);

// Which of 16 values is number `index` of the first or the second matrix of eight.
DEVICE int in_fours(int index, int second) { return index / 2 * 4 + second * 2 + index % 2; }

// The grid is rows / 16, batch entries and tokens / 8. Strides are in units of four values. `weight_stride` is between
// rows, or with COLUMN_MAJOR between columns.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
batched_gemv(In<bf16, int2> input, int token_stride, int input_batch_stride, In<bf16, int2> weights, int weight_stride,
             int weight_batch_stride, Out<AnyOf<bf16, float>, void> output, int tokens) {
  __shared__ float partials[WARPS][4][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_step = warp * STEPS, first_token = blockIdx.z * 8;
  weights += i64(blockIdx.y) * weight_batch_stride + lane % 4;
  int2 halves[STEPS][2], values[STEPS];
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) {
    const int step = first_step + i / 2, half = i % 2;
    halves[i / 2][half] =
        load(COLUMN_MAJOR ? weights + i64(step * 16 + in_fours(lane / 4, half)) * weight_stride + blockIdx.x * 4
                          : weights + i64(blockIdx.x * 16 + half * 8 + lane / 4) * weight_stride + step * 4);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  input += i64(min(first_token + lane / 4, tokens - 1)) * token_stride + blockIdx.y * input_batch_stride + lane % 4;
#pragma unroll
  for (int i = 0; i < STEPS; ++i) values[i] = load(input + (first_step + i) * 4);
  keep_loads_together();

  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    const u32 a = halves[i][0].x, b = halves[i][0].y, c = halves[i][1].x, d = halves[i][1].y;
    if (COLUMN_MAJOR) warp_mma(sums, {transposed(a), transposed(b), transposed(c), transposed(d)}, values[i].x, values[i].y);
    else warp_mma(sums, {a, c, b, d}, values[i].x, values[i].y);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) partials[warp][i][lane] = sums[i];
  __syncthreads();

  // Warp i sums accumulator i over all warps.
  float total = 0.f;
#pragma unroll
  for (int from = 0; from < WARPS; ++from) total += partials[from][warp][lane];
  const int token = first_token + lane % 4 * 2 + warp % 2;
  const int row = COLUMN_MAJOR ? in_fours(lane / 4, warp / 2) : warp / 2 * 8 + lane / 4;
  const int at = ((token * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 16 + row;
  if (token >= tokens) return;
  if (FLOAT_OUTPUT) static_cast<float*>(output)[at] = total;
  else static_cast<u16*>(output)[at] = pack_bf16(total, 0.f);
}
