// Quantizes rows of COLUMNS BF16 values to E4M3 with one scale per row, in the column order of `dequant_to_fp8`.
//
// A warp handles a row, and a thread blocks of 16 values. Each scale is multiplied by its row's factor, if given.

constexpr int WARPS = 4, BLOCKS = COLUMNS / 16, OWN_BLOCKS = (BLOCKS + 31) / 32;
constexpr float E4M3_MAX = 448.f;
static_assert(COLUMNS % 64 == 0);

DEVICE u32 four_bytes(u32 first, u32 second, float factor) {
  return pack_e4m3(low_bf16(first) * factor, high_bf16(first) * factor) |
         pack_e4m3(low_bf16(second) * factor, high_bf16(second) * factor) << 16;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
fp8_quantize(In<bf16, int4> input, Optional<In<float, int>> factors, Out<u8, uint4> output, Out<float> scales,
             int rows) {
  const int row = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= rows) return;

  int4 left[OWN_BLOCKS] = {}, right[OWN_BLOCKS] = {};
#pragma unroll
  for (int i = 0; i < OWN_BLOCKS; ++i) {
    const int4* from = input + (u64(row) * BLOCKS + lane + 32 * i) * 2;
    if (lane + 32 * i < BLOCKS) left[i] = load(from), right[i] = load(from + 1);
  }
  const float factor = factors ? __int_as_float(load(factors + row)) : 1.f;
  float amax = 1e-30f;
#pragma unroll
  for (int i = 0; i < OWN_BLOCKS; ++i) {
    const int words[8] = {left[i].x, left[i].y, left[i].z, left[i].w, right[i].x, right[i].y, right[i].z, right[i].w};
#pragma unroll
    for (int j = 0; j < 8; ++j) amax = fmaxf(amax, fmaxf(fabsf(low_bf16(words[j])), fabsf(high_bf16(words[j]))));
  }
  amax = __uint_as_float(warp_max(__float_as_uint(amax)));
  if (lane == 0) scales[row] = amax / E4M3_MAX * factor;
  const float inverse = E4M3_MAX / amax;
#pragma unroll
  for (int i = 0; i < OWN_BLOCKS; ++i)
    if (lane + 32 * i < BLOCKS)
      output[u64(row) * BLOCKS + lane + 32 * i] = {
          four_bytes(left[i].x, right[i].x, inverse), four_bytes(left[i].y, right[i].y, inverse),
          four_bytes(left[i].z, right[i].z, inverse), four_bytes(left[i].w, right[i].w, inverse)};
}
