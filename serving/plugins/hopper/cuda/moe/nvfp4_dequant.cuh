// Dequantizes NVFP4 expert weights, in the layout of ops/moe/weights.py, to BF16 or E4M3 MMA operands.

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
DEVICE void dequant_to_bf16(u32 (&operand)[4], u32 word, u32 scale_bytes) {
  scale_values(operand, word, masked_or(ODD ? scale_bytes >> 4 : scale_bytes << 4, 0x0FF00FF0, 0x70007000));
}

// The ratio of `dequant_to_fp8`'s result to `dequant_to_bf16`'s. The former is value * scale / 8, which fits E4M3.
constexpr float FP8_SCALE = 32.f;

// Sixteen columns in E4M3, as columns 2t, 2t + 1, 2t + 8 and 2t + 9 for thread t. fp8_quantize.cu has the same order.
//
// The products are made so small that bits 10 to 4 of a BF16 are the E4M3's. Half a unit is added to each scale, and
// truncating such a product then equals rounding the true one to even, except among the subnormal numbers.
template <bool ODD>
DEVICE void dequant_to_fp8(u32& upper_row, u32& lower_row, u32 word, u32 scale_bytes) {
  constexpr u32 BIAS = (109 << 7 | 8) * 0x00010001, HIGH_BYTES = 0x7531;
  u32 p[4];
  scale_values(p, word, __byte_perm(scale_bytes, 0, ODD ? 0x4341 : 0x4240) * 16 + BIAS);
  upper_row = masked_or(__byte_perm(p[0], p[2], HIGH_BYTES), 0x80808080, __byte_perm(p[0] * 16, p[2] * 16, HIGH_BYTES));
  lower_row = masked_or(__byte_perm(p[1], p[3], HIGH_BYTES), 0x80808080, __byte_perm(p[1] * 16, p[3] * 16, HIGH_BYTES));
}
