// Samples one code from a row of logits with top-k and then top-p, and copies that code's embedding. One block per row.
//
// As in Transformers, top-k keeps every tie with the k-th logit. Probabilities are integers, so the result does not
// depend on the order in which threads add them.
//
// Compile-time parameters: VOCABULARY, HIDDEN, TOP_K, TOP_P.

constexpr int THREADS = VOCABULARY / 8;
constexpr float LARGEST_MASS = float(1u << 31) / VOCABULARY;
static_assert(VOCABULARY % 256 == 0 && THREADS <= 1024 && TOP_K >= 1 && TOP_K <= VOCABULARY);

// A key's high half sorts as its logit does. Its low half gives the code, and breaks ties towards the lowest.
DEVICE u32 sort_key(u32 float_bits, int code) {
  return ((float_bits >> 31 ? ~float_bits : float_bits | 0x80000000) & 0xFFFF0000) | (0xFFFF - code);
}
DEVICE float logit_of(u32 key) { return high_bf16(key >> 31 ? key & 0x7FFFFFFF : ~key); }

extern "C" __global__ void __launch_bounds__(THREADS)
sample_code(In<bf16, int4> logits, In<float, int> uniforms, In<bf16, int4> embeddings, Out<i64> codes, Out<bf16, int4> output) {
  __shared__ u32 counts[16], top_keys[VOCABULARY], masses[VOCABULARY], masses_before[VOCABULARY];
  __shared__ u32 largest, candidates, total, kept_total, chosen;
  const int thread = threadIdx.x, row = blockIdx.x;
  if (thread < 16) counts[thread] = 0;
  if (thread == 0) largest = candidates = total = kept_total = chosen = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int4 loaded = load(logits + row * THREADS + thread);
  const float uniform = __int_as_float(load(uniforms + row));
  const u32 words[] = {u32(loaded.x), u32(loaded.y), u32(loaded.z), u32(loaded.w)};
  u32 keys[8], own_largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    keys[i] = sort_key(i % 2 ? words[i / 2] : words[i / 2] << 16, 8 * thread + i);
    own_largest = max(own_largest, keys[i]);
  }
  own_largest = warp_max(own_largest);
  if (thread % 32 == 0) atomicMax(&largest, own_largest);

  // Finds the k-th largest logit, one bit at a time.
  u32 threshold = 0;
#pragma unroll
  for (int bit = 0; bit < 16; ++bit) {
    const u32 trial = threshold | 0x80000000 >> bit;
    u32 count = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) count += keys[i] >= trial;
    count = __reduce_add_sync(~0u, count);
    if (thread % 32 == 0) atomicAdd(counts + bit, count);
    __syncthreads();
    if (counts[bit] >= TOP_K) threshold = trial;
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (keys[i] < threshold) continue;
    const u32 at = atomicAdd(&candidates, 1), mass = u32(LARGEST_MASS * __expf(logit_of(keys[i]) - logit_of(largest)));
    top_keys[at] = keys[i], masses[at] = mass;
    atomicAdd(&total, mass);
  }
  __syncthreads();
  for (int own = thread; own < candidates; own += THREADS) {
    u32 before = 0;
#pragma unroll 8
    for (int other = 0; other < candidates; ++other) before += top_keys[other] > top_keys[own] ? masses[other] : 0;
    masses_before[own] = before;
    if (before == 0 || before < double(TOP_P) * total) atomicMax(&kept_total, before + masses[own]);
  }
  __syncthreads();
  // With NaN logits no candidate matches, and the code stays 0.
  const u32 target = min(u32(double(uniform) * kept_total), kept_total - 1);
  for (int own = thread; own < candidates; own += THREADS)
    if (masses_before[own] <= target && target - masses_before[own] < masses[own]) chosen = 0xFFFF - (top_keys[own] & 0xFFFF);
  __syncthreads();
  if (thread == 0) codes[row] = chosen;
  for (int i = thread; i < HIDDEN / 8; i += THREADS) output[row * (HIDDEN / 8) + i] = __ldg(embeddings + chosen * (HIDDEN / 8) + i);
}
