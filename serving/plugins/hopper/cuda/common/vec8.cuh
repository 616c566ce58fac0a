// Eight adjacent values in float32, which is one 16-byte load of BF16.

struct Vec8 {
  float at[8];

  DEVICE Vec8 operator*(float factor) const {
    Vec8 result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = at[i] * factor;
    return result;
  }
  DEVICE Vec8 operator*(const Vec8& other) const {
    Vec8 result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = at[i] * other.at[i];
    return result;
  }
  DEVICE Vec8 operator+(const Vec8& other) const {
    Vec8 result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = at[i] + other.at[i];
    return result;
  }
  DEVICE float dot(const Vec8& other) const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += at[i] * other.at[i];
    return sum;
  }
  DEVICE float squares() const { return dot(*this); }
  DEVICE int4 bf16() const {
    return make_int4(pack_bf16(at[0], at[1]), pack_bf16(at[2], at[3]), pack_bf16(at[4], at[5]), pack_bf16(at[6], at[7]));
  }
  DEVICE int2 e4m3() const {
    return make_int2(pack_e4m3(at[0], at[1]) | pack_e4m3(at[2], at[3]) << 16,
                     pack_e4m3(at[4], at[5]) | pack_e4m3(at[6], at[7]) << 16);
  }
};

DEVICE Vec8 widen(int4 v) {
  return {low_bf16(v.x), high_bf16(v.x), low_bf16(v.y), high_bf16(v.y),
          low_bf16(v.z), high_bf16(v.z), low_bf16(v.w), high_bf16(v.w)};
}

// Sums over aligned groups of LANES threads.
template <int LANES>
DEVICE float sum_over(float value) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}
