// CUDA's built-ins and the hardware half of backlit's CUDA header, on the simulator. That header
// includes this one, after its types, when the compiler is not a CUDA compiler.
//
// A buffer knows its size, and every function takes its caller's line as a default argument.
#include "machine.h"

#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define BL_INLINE static inline
#define BL_TURING 1  // so that its forms of some functions, which are plain C++, serve here too
#define SIM_FAST inline __attribute__((always_inline))
#define SIM_BRIEF __attribute__((optimize("O0")))
#define SIM_LINE int line = __builtin_LINE()
#define SIM_ENTRY(name) \
  extern "C" __attribute__((visibility("default"))) void sim_entry_##name(const u64 *words)

struct SimIndex {
  unsigned x;
};
#define threadIdx (SimIndex{sim_position.thread})
#define blockIdx (SimIndex{sim_position.block})
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

// Parsing <math.h> would take longer than building a small kernel.
#define SIM_UNARY(name) extern "C" f64 name(f64) noexcept; extern "C" f32 name##f(f32) noexcept;
#define SIM_BINARY(name) \
  extern "C" f64 name(f64, f64) noexcept; extern "C" f32 name##f(f32, f32) noexcept;
SIM_UNARY(fabs) SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(rint) SIM_UNARY(sqrt)
SIM_UNARY(cbrt) SIM_UNARY(exp) SIM_UNARY(exp2) SIM_UNARY(expm1) SIM_UNARY(log) SIM_UNARY(log2)
SIM_UNARY(log1p) SIM_UNARY(sin) SIM_UNARY(cos) SIM_UNARY(tan) SIM_UNARY(tanh) SIM_UNARY(erf)
SIM_UNARY(erfc) SIM_BINARY(pow) SIM_BINARY(atan2) SIM_BINARY(fmod) SIM_BINARY(copysign)
#define fma __builtin_fma
#define fmaf __builtin_fmaf

template <class To, class From> SIM_FAST To bl_bits(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}

BL_INLINE f32 widen_f16(f16 x) { return sim_from_f16(x); }
BL_INLINE f16 narrow_f16(f32 x) { return sim_to_f16(x); }
BL_INLINE f32 exp2_f32(f32 x) { return x < -126 ? 0 : exp2f(x); }
BL_INLINE f32 bl_reciprocal(f32 x) { return 1 / x; }

// A handle is the address of a `Condition` of conditionals.py: its value, and that it is set.
BL_INLINE void cudaGraphSetConditional(u64 handle, u32 value) {
  ((u32 *)handle)[0] = value, ((u32 *)handle)[1] = 1;
}

// Memory.

template <class T, bool Shared> struct Memory {
  T *base;
  long count;

  SIM_FAST void *read(long i, int lanes, int line) const {
    return (Shared ? sim_shared_read : sim_global_read)(base, count, i, sizeof(T), lanes, line);
  }
  SIM_FAST void *write(long i, int lanes, int line) const {
    return (Shared ? sim_shared_write : sim_global_write)(base, count, i, sizeof(T), lanes, line);
  }
};

template <class T> Memory<T, false> bl_global(const u64 *table, u64 ref, i64 count, SIM_LINE) {
  u64 address = table[ref >> 44] + (ref & ((1ULL << 44) - 1));
  long bytes = sim_global_buffer(address, count * sizeof(T), ref >> 44, line);
  return {(T *)address, bytes / (long)sizeof(T)};
}
template <class T> Memory<T, true> bl_shared(i32 offset, i32 count, SIM_LINE) {
  return {(T *)sim_shared_buffer(offset, count, sizeof(T), line), count};
}

template <class T, bool S> T load(Memory<T, S> p, i64 i, SIM_LINE) {
  return *(T *)p.read(i, 1, line);
}
template <int N, class T, bool S> Vector<T, N> load(Memory<T, S> p, i64 i, SIM_LINE) {
  return *(Vector<T, N> *)p.read(i, N, line);
}
template <class T, bool S, class U> void store(Memory<T, S> p, i64 i, U x, SIM_LINE) {
  *(T *)p.write(i, 1, line) = x;
}
template <class T, bool S, int N> void store(Memory<T, S> p, i64 i, Vector<T, N> x, SIM_LINE) {
  *(Vector<T, N> *)p.write(i, N, line) = x;
}

template <int N, class T>
void async_copy(Memory<T, true> to, i32 j, Memory<T, false> from, i64 i, i1 mask, SIM_LINE) {
  sim_async_copy(to.base, to.count, j, sizeof(T), N, line, mask ? from.read(i, N, line) : nullptr);
}
BL_INLINE void async_commit() { sim_async_commit(); }
template <int Pending> void async_wait() { sim_async_wait(Pending); }

// Threads and warps. Masks must name the whole warp.

BL_INLINE void __syncthreads(SIM_LINE) { sim_barrier(line); }
BL_INLINE void __syncwarp(SIM_LINE) { sim_warp_barrier(line); }
BL_INLINE void grid_barrier(SIM_LINE) { sim_grid_barrier(line); }

template <class T> T __shfl_sync(u32, T x, int lane, SIM_LINE) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  return bl_bits<T>(sim_shuffle(bits, lane & 31, line));
}
template <class T> T __shfl_xor_sync(u32 mask, T x, int flip, SIM_LINE) {
  return __shfl_sync(mask, x, threadIdx.x ^ flip, line);
}
template <class T> T __shfl_up_sync(u32 mask, T x, u32 distance, SIM_LINE) {
  return __shfl_sync(mask, x, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance), line);
}
BL_INLINE u32 __ballot_sync(u32, i1 vote, SIM_LINE) { return sim_ballot(vote, line); }

#define SIM_LDMATRIX(name, transposed) \
  template <class T> Vector<i32, 4> name(Memory<T, true> p, i32 i, SIM_LINE) { \
    Vector<i32, 4> fragment; \
    sim_load_matrices(p.read(i, 16 / sizeof(T), line), transposed, &fragment, line); \
    return fragment; \
  }
SIM_LDMATRIX(load_matrices, false)
SIM_LDMATRIX(load_transposed_matrices, true)

#define SIM_MMA(name, type) \
  BL_INLINE Vector<f32, 4> name(Vector<i32, 4> a, Vector<i32, 2> b, Vector<f32, 4> c, SIM_LINE) { \
    sim_mma(type, &a, &b, c.at, line); \
    return c; \
  }
SIM_MMA(mma_f16, SIM_MMA_F16)
SIM_MMA(mma_bf16, SIM_MMA_BF16)
SIM_MMA(mma_tf32, SIM_MMA_TF32)

// Warpgroups.

BL_INLINE void publish() { sim_publish(); }
template <int N> void group_begin(f32 (&)[N]) {}
BL_INLINE void group_commit(SIM_LINE) { sim_group_commit(line); }
template <int Pending, int N> void group_wait(f32 (&)[N], SIM_LINE) {
  sim_group_wait(Pending, line);
}
BL_INLINE SimOperand matrix(Memory<u16, true> p, i32 i, i32 across) {
  return {nullptr, p.base + i, across};
}
BL_INLINE SimOperand sim_operand(const Vector<i32, 4> &registers, bool) { return {&registers}; }
BL_INLINE SimOperand sim_operand(SimOperand x, bool transposed) {
  return {nullptr, x.start, x.across, transposed};
}

#define SIM_GROUP_MMA(name, type) \
  template <int Down, int Across, int Fresh, int N, class A> \
  void name(f32 (&sums)[N], const A &a, SimOperand b, SIM_LINE) { \
    if (Fresh) __builtin_memset(sums, 0, sizeof sums); \
    sim_group_mma(type, sums, 2 * N, sim_operand(a, Down), sim_operand(b, Across), line); \
  }
SIM_GROUP_MMA(group_mma_f16, SIM_MMA_F16)
SIM_GROUP_MMA(group_mma_bf16, SIM_MMA_BF16)
