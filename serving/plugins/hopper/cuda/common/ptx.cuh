// Thin wrappers for the PTX that the kernels use. NVRTC compiles them without any CUDA header.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

// Programmatic dependent launch (PDL): a kernel may start early, and then waits here for the one before it.
// A layer's last kernel lets the next start only once all that came before the layer has ended, as other code assumes.
// Even a block with no work waits, so that a kernel's end implies the end of all before it.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Loads data that an earlier kernel wrote. A plain load could be moved above the wait, or served by a stale cache line.
DEVICE int load(const int* from) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}
DEVICE int2 load(const int2* from) {
  int2 v;
  asm volatile("ld.global.cg.v2.s32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
  return v;
}
DEVICE int4 load(const int4* from) {
  int4 v;
  asm volatile("ld.global.cg.v4.s32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

// Call after a batch of loads. To save registers, ptxas would otherwise issue each only after the previous one is used.
DEVICE void keep_loads_together() { __syncwarp(); }

// A release increment: publishes this thread's writes, and those it has synchronised with, to `wait_until_counted`.
DEVICE void count_after_writes(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE void wait_until_counted(const int* counter, int count) {
  int seen;
  do asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  while (seen < count);
}

DEVICE u32 pack_bf16(float low, float high) {
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

DEVICE float low_bf16(u32 both) { return __uint_as_float(both << 16); }
DEVICE float high_bf16(u32 both) { return __uint_as_float(both & 0xFFFF0000); }
DEVICE u32 pack_e4m3(float low, float high) {
  unsigned short both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  return both;
}
// The low two E4M3 values, exactly, as float16.
DEVICE u32 widen_e4m3(u32 bytes) {
  u32 both;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"((unsigned short)bytes));
  return both;
}
DEVICE u32 pack_f16(float low, float high) {
  u32 both;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u32 warp_max(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xFFFFFFFF;" : "+r"(value));
  return value;
}
// Transposes the 8 x 8 matrix that a warp holds.
DEVICE u32 transposed(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}
// 16 rows by 16 columns of BF16, times 8 tokens.
DEVICE void warp_mma(float (&sums)[4], const u32 (&rows)[4], u32 left, u32 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(left), "r"(right));
}

DEVICE void warp_mma_f16(float (&sums)[4], const u32 (&rows)[4], u32 left, u32 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(left), "r"(right));
}

// Multiplies two BF16 values by the low or the high half of `factors`.
template <bool HIGH>
DEVICE u32 scale_bf16(u32 values, u32 factors) {
  u32 product;
  if (HIGH)
    asm("{.reg .b16 l, h; .reg .b32 f; mov.b32 {l, h}, %2; mov.b32 f, {h, h}; mul.rn.bf16x2 %0, %1, f;}"
        : "=r"(product) : "r"(values), "r"(factors));
  else
    asm("{.reg .b16 l, h; .reg .b32 f; mov.b32 {l, h}, %2; mov.b32 f, {l, l}; mul.rn.bf16x2 %0, %1, f;}"
        : "=r"(product) : "r"(values), "r"(factors));
  return product;
}

// (bits & mask) | rest in one instruction, which the compiler does not find when two of them are constants.
DEVICE u32 masked_or(u32 bits, u32 mask, u32 rest) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
  return result;
}

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
      ::"r"(barrier), "r"(parity) : "memory");
}
// Named barriers need constant ids. With a variable a block claims all sixteen, and fewer blocks fit on an SM.
template <int COUNT>
DEVICE void sync_warpgroup(int group) {
  if (COUNT == 1 || group == COUNT - 1) asm volatile("bar.sync %0, 128;" ::"n"(COUNT) : "memory");
  else if constexpr (COUNT > 1) sync_warpgroup<COUNT - 1>(group);
}

// Called by a whole warpgroup, which then has this many registers per thread.
template <int LEFT>
DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT)); }
template <int TOTAL>
DEVICE void acquire_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TOTAL)); }

// A block may send to another only once that one has set up its barriers.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE u32 in_block(int block, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}
// Writes to a block of this cluster, and counts the bytes on its barrier. The cluster has at least two.
DEVICE void send(int block, u32 to, u32 barrier, float x) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
               ::"r"(in_block(block, to)), "r"(in_block(block, barrier)), "f"(x) : "memory");
}
DEVICE void send(int block, u32 to, u32 barrier, float x, float y) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];"
               ::"r"(in_block(block, to)), "r"(in_block(block, barrier)), "f"(x), "f"(y) : "memory");
}
DEVICE void send(int block, u32 to, u32 barrier, float4 v) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(in_block(block, to)), "r"(in_block(block, barrier)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

// Orders ordinary accesses to shared memory before those of the tensor cores and TMA.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Left to itself, the compiler takes five instructions for the address of from[index].
DEVICE void copy_16_bytes(u32 to, const int4* from, u32 index) {
  asm volatile("{.reg .u64 a; mad.wide.u32 a, %2, 16, %1; cp.async.cg.shared.global [%0], [a], 16;}"
               ::"r"(to), "l"(from), "r"(index) : "memory");
}
DEVICE void copy_16_bytes_or_zeros(u32 to, const int4* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
DEVICE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_groups_of_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
DEVICE void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
DEVICE void wait_until_stores_are_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void wait_until_stores_are_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void load_shared(u32 (&v)[4], u32 from) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(from));
}
DEVICE void load_shared(u32 (&v)[2], u32 from) {
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "r"(from));
}
DEVICE u32 load_shared(u32 from) {
  u32 value;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(from));
  return value;
}
// Four matrices of 8 x 8 pairs of bytes. Each thread names one row.
DEVICE void load_matrices(u32 (&v)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(row) : "memory");
}
DEVICE void load_transposed(u32 (&v)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(row) : "memory");
}
DEVICE void store_shared(u32 to, float value) { asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory"); }
DEVICE void store_shared(u32 to, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
DEVICE void store_transposed(u32 to, u32 matrix) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(to), "r"(matrix) : "memory");
}
DEVICE void store_transposed(u32 to, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               ::"r"(to), "r"(first), "r"(second) : "memory");
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// Keeps the compiler from moving a use of an accumulator across a wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// A wgmma descriptor for rows of 128 bytes in shared memory, swizzled in groups of eight rows.
DEVICE u64 swizzled_rows(u32 address) { return u64(0x40000040) << 32 | 0x10000 | (address >> 4); }
