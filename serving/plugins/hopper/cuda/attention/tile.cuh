// One warp's attention over a tile of 16 cached tokens. Tokens are the rows of each MMA, and eight queries its columns.
//
// A thread has two queries. Element i of a fragment belongs to query lane % 4 * 2 + i % 2, and to row lane / 4 + i / 2 * 8.

constexpr float LOG2_E = 1.4426950409f, MASKED = -3e38f;

// For keys in E4M3, a thread takes four adjacent values of a query, which only reorders the sum.
DEVICE u32 bf16_to_f16(u32 both) { return pack_f16(low_bf16(both), high_bf16(both)); }

// Sixteen columns of keys, as ldmatrix gives them for the upper and the lower eight tokens.
DEVICE void score_e4m3(float (&scores)[4], u32 upper, u32 lower, const u32 (&query)[2]) {
  warp_mma_f16(scores, {widen_e4m3(upper), widen_e4m3(lower), widen_e4m3(upper >> 16), widen_e4m3(lower >> 16)},
               query[0], query[1]);
}

// Sixteen columns of values, from a transposing ldmatrix. Rows g and g + 8 of `sums` are columns 2g and 2g + 1.
DEVICE void add_e4m3_values(float (&sums)[4], u32 upper, u32 lower, u32 upper_probs, u32 lower_probs) {
  const u32 early = __byte_perm(upper, 0, 0x3120), late = __byte_perm(lower, 0, 0x3120);
  warp_mma_f16(sums, {widen_e4m3(early), widen_e4m3(early >> 16), widen_e4m3(late), widen_e4m3(late >> 16)}, upper_probs,
               lower_probs);
}

// In base 2. What a query sums before its first unmasked token is scaled to zero when that token comes.
struct OnlineSoftmax {
  float row_max[2] = {MASKED, MASKED}, totals[2] = {};

  // Turns the scores of several tiles into probabilities, and rescales the sums so far to match.
  template <int TILES, int STEPS>
  DEVICE void update(float (&scores)[TILES][4], float (&sums)[STEPS][4]) {
    float rescale[2];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float new_max = row_max[query];
#pragma unroll
      for (int i = query; i < 4 * TILES; i += 2) new_max = fmaxf(new_max, scores[i / 4][i % 4]);
#pragma unroll
      for (int step = 4; step < 32; step *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, step));
      rescale[query] = exp2_approx(row_max[query] - new_max), row_max[query] = new_max;
      totals[query] *= rescale[query];
#pragma unroll
      for (int i = query; i < 4 * TILES; i += 2)
        totals[query] += scores[i / 4][i % 4] = exp2_approx(scores[i / 4][i % 4] - new_max);
    }
    if (__any_sync(~0u, rescale[0] != 1.f || rescale[1] != 1.f)) {
#pragma unroll
      for (int i = 0; i < 4 * STEPS; ++i) sums[i / 4][i % 4] *= rescale[i % 2];
    }
  }

  // The whole warp must call this.
  DEVICE float total(int query) const {
    float sum = totals[query];
#pragma unroll
    for (int step = 4; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    return sum;
  }
};
