// Turns expert weights, in the order of layout.py, into operands for the tensor cores, and applies the activations.

enum Activation { NONE, SILU, GELU_TANH, RELU2 };
__host__ __device__ constexpr bool gated(Activation activation) { return activation == SILU || activation == GELU_TANH; }

constexpr int CHUNK_VALUE_BYTES = 2048, CHUNK_BYTES = CHUNK_VALUE_BYTES + 256;

// A thread's eight weights times their two rows' block scales, exactly.
DEVICE void scale_values(u32 (&products)[4], u32 word, u32 scales) {
  constexpr u32 VALUE = 0x81C081C0;
  const u32 scattered = masked_or(word << 1, 0x80008000, masked_or(word >> 5, 0x01000100, word >> 4 & 0x00C000C0));
  products[0] = scale_bf16<false>(word & VALUE, scales);
  products[1] = scale_bf16<true>(word << 3 & VALUE, scales);
  products[2] = scale_bf16<false>(word << 6 & VALUE, scales);
  products[3] = scale_bf16<true>(scattered, scales);
}

// Sixteen columns in BF16. A word of scales serves an even step and the odd one after it.
template <bool ODD>
DEVICE void unpack(u32 (&operand)[4], u32 word, u32 scale_bytes) {
  scale_values(operand, word, masked_or(ODD ? scale_bytes >> 4 : scale_bytes << 4, 0x0FF00FF0, 0x70007000));
}

// What `fold` gives is this many times what `unpack` gives: an eighth of value times scale, which fits E4M3.
constexpr float FOLDED = 32.f;

// Sixteen columns in E4M3, as columns 2t, 2t + 1, 2t + 8 and 2t + 9 for thread t. quantize.cu has the same order.
//
// The products are made so small that bits 10 to 4 of a BF16 are the E4M3's. Half a unit is added to each scale, and
// cutting such a product short then equals rounding the true one to even, except among the subnormal numbers.
template <bool ODD>
DEVICE void fold(u32& upper_row, u32& lower_row, u32 word, u32 scale_bytes) {
  constexpr u32 BIAS = (109 << 7 | 8) * 0x00010001, HIGH_BYTES = 0x7531;
  u32 p[4];
  scale_values(p, word, __byte_perm(scale_bytes, 0, ODD ? 0x4341 : 0x4240) * 16 + BIAS);
  upper_row = masked_or(__byte_perm(p[0], p[2], HIGH_BYTES), 0x80808080, __byte_perm(p[0] * 16, p[2] * 16, HIGH_BYTES));
  lower_row = masked_or(__byte_perm(p[1], p[3], HIGH_BYTES), 0x80808080, __byte_perm(p[1] * 16, p[3] * 16, HIGH_BYTES));
}

// ROUGH takes half the time, and is off by up to 2^-12 of x.
template <Activation KIND, bool ROUGH = false>
DEVICE float activate(float x) {
  if (KIND == NONE) return x;
  // Written so that a NaN stays one.
  if (KIND == RELU2) return x < 0.f ? 0.f : x * x;
  // GELU's 0.5 * (1 + tanh(u)) is the sigmoid of 2u.
  const float logit = KIND == SILU ? x : x * (1.5957691216f + 0.0713548163f * x * x);
  return ROUGH ? 0.5f * x * rough_tanh(0.5f * logit) + 0.5f * x : __fdividef(x, 1.f + __expf(-logit));
}
