// Dequantizes NVFP4 weights in Marlin's layout (see ops/linear/marlin_layout.py) to BF16 MMA operands.

// The accumulators must be multiplied by this and by the layer's global scale.
constexpr float DEQUANT_SCALE = 0x1p-112f;

// Two FP4 values at bit SHIFT of each half, as BF16 times 2^-126. Multiplying copies their bits to both places.
template <int SHIFT>
DEVICE u32 values_at(u32 word) {
  return (word & 0x000F000F << SHIFT) * (0x1040 >> SHIFT) & 0x81C081C0;
}

// Sixteen rows by sixteen columns. Bytes 0 and 2 have the two rows' scales.
DEVICE void dequant_to_bf16(u32 (&operand)[4], u32 word, u32 bytes) {
  // As BF16 times 2^119. The top bit is set in every nonzero scale, so a zero stays zero.
  const u32 scales = (bytes & 0x00FF00FF) * 16 + (bytes & 0x00800080) * 224;
  operand[0] = scale_bf16<false>(values_at<0>(word), scales);
  operand[1] = scale_bf16<true>(values_at<0>(word >> 8), scales);
  operand[2] = scale_bf16<false>(values_at<4>(word), scales);
  operand[3] = scale_bf16<true>(values_at<4>(word >> 8), scales);
}
