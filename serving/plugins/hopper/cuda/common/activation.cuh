// Activation functions. ops/activation.py uses the same names.

enum Activation { NONE, SILU, GELU_TANH, RELU2 };
__host__ __device__ constexpr bool gated(Activation activation) { return activation == SILU || activation == GELU_TANH; }

// APPROX takes half the time, and is off by up to 2^-12 of x.
template <Activation KIND, bool APPROX = false>
DEVICE float activate(float x) {
  if (KIND == NONE) return x;
  // Written so that a NaN stays one.
  if (KIND == RELU2) return x < 0.f ? 0.f : x * x;
  // GELU's 0.5 * (1 + tanh(u)) is the sigmoid of 2u.
  const float logit = KIND == SILU ? x : x * (1.5957691216f + 0.0713548163f * x * x);
  return APPROX ? 0.5f * x * tanh_approx(0.5f * logit) + 0.5f * x : __fdividef(x, 1.f + __expf(-logit));
}
