// Types and intrinsics for backlit's CUDA kernels. Compile with --std=c++17 --fmad=false.
// It includes no CUDA header, so NVRTC needs none.

typedef bool i1;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef u16 f16, bf16;  // bits: nothing is computed in these types
typedef float f32;
typedef double f64;

template <class T, int N> struct Vector { T at[N]; };

#ifndef __CUDACC__
#include "intrinsics.h"  // the same functions on the simulator, which checks each use
#else

#define BL_INLINE __device__ __forceinline__
#define BL_TURING (__CUDA_ARCH__ < 800)
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#endif

template <class To, class From> BL_INLINE To bl_bits(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// A launch operand is a slot of the call's table, and a byte offset.
template <class T> BL_INLINE T *bl_global(const u64 *table, u64 ref, i64 count) {
  return (T *)__cvta_global_to_generic(table[ref >> 44] + (ref & ((1ULL << 44) - 1)));
}
template <class T> BL_INLINE T *bl_shared(i32 offset, i32 count) {
  extern __shared__ __align__(1024) uint4 bl_shared_memory[];
  return (T *)((char *)bl_shared_memory + offset);
}
BL_INLINE u32 bl_shared_address(const void *p) { return (u32)__cvta_generic_to_shared(p); }

// The blocks' shares add up to 2^31. So the last arrival flips the counter's top bit, and leaves
// the other bits 0 for the next barrier.
BL_INLINE void grid_barrier() {
  static u32 counter;
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 share = blockIdx.x ? 1 : 0x80000001u - gridDim.x, before, now;
    u64 at = __cvta_generic_to_global(&counter);
    asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(at), "r"(share) : "memory");
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(at) : "memory");
    while ((now ^ before) >> 31 == 0);
  }
  __syncthreads();
}

// A vector moves in the widest words that it fills.
template <int Bytes> struct Words { uint4 at[Bytes / 16]; };
template <> struct Words<8> { uint2 at; };
template <> struct Words<4> { u32 at; };
template <> struct Words<2> { u16 at; };

template <class T> BL_INLINE T load(T *p, i64 i) { return p[i]; }
template <int N, class T> BL_INLINE Vector<T, N> load(T *p, i64 i) {
  return bl_bits<Vector<T, N>>(*(const Words<N * sizeof(T)> *)(p + i));
}
template <class T, class U> BL_INLINE void store(T *p, i64 i, U x) { p[i] = x; }
template <class T, int N> BL_INLINE void store(T *p, i64 i, Vector<T, N> x) {
  *(Words<sizeof x> *)(p + i) = bl_bits<Words<sizeof x>>(x);
}

template <int N, class T> BL_INLINE void async_copy(T *to, i32 j, T *from, i64 i, i1 mask) {
  constexpr int BYTES = N * sizeof(T);
  u32 target = bl_shared_address(to + j);
  u64 source = __cvta_generic_to_global(mask ? from + i : from);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(target), "l"(source), "r"(mask ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(target), "l"(source), "n"(BYTES), "r"(mask ? BYTES : 0) : "memory");
}
BL_INLINE void async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> BL_INLINE void async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

#define BL_LDMATRIX(name, order) \
  template <class T> BL_INLINE Vector<i32, 4> name(T *p, i32 i) { \
    Vector<i32, 4> r; \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(r.at[0]), "=r"(r.at[1]), "=r"(r.at[2]), "=r"(r.at[3]) \
                 : "r"(bl_shared_address(p + i)) : "memory"); \
    return r; \
  }
BL_LDMATRIX(load_matrices, "")
BL_LDMATRIX(load_transposed_matrices, ".trans")

BL_INLINE i32 bl_tf32(i32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__int_as_float(bits)));
  return bits;
}
#define BL_MMA(T, shape, operand) \
  BL_INLINE Vector<f32, 4> mma_##T(Vector<i32, 4> a, Vector<i32, 2> b, Vector<f32, 4> c) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." #T "." #T ".f32 " \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3]) \
                 : "r"(operand(a.at[0])), "r"(operand(a.at[1])), "r"(operand(a.at[2])), \
                   "r"(operand(a.at[3])), "r"(operand(b.at[0])), "r"(operand(b.at[1]))); \
    return c; \
  }
#if BL_TURING  // it multiplies only f16, and half as deep
BL_INLINE Vector<f32, 4> mma_f16(Vector<i32, 4> a, Vector<i32, 2> b, Vector<f32, 4> c) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
                 : "r"(a.at[2 * half]), "r"(a.at[2 * half + 1]), "r"(b.at[half]));
  return c;
}
#else
BL_MMA(f16, "m16n8k16", )
BL_MMA(bf16, "m16n8k16", )
BL_MMA(tf32, "m16n8k8", bl_tf32)
#endif

// Warpgroups, on sm_90a. Naming the sums keeps the compiler from moving their other uses past.
template <int N> BL_INLINE void bl_name(f32 (&sums)[N]) {
#pragma unroll
  for (int n = 0; n < N; ++n) asm volatile("" : "+f"(sums[n]) :: "memory");
}
BL_INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int N> BL_INLINE void group_begin(f32 (&sums)[N]) {
  bl_name(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
BL_INLINE void group_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending, int N> BL_INLINE void group_wait(f32 (&sums)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
  bl_name(sums);
}
// A descriptor, in units of 16 bytes: the start, the way to the next 64 columns, the way to the
// next eight lines, and the swizzle of 128 bytes. In a cluster, an address's high bits name a block.
BL_INLINE u64 matrix(u16 *p, i32 i, u32 across) {
  u32 start = bl_shared_address(p) & 0x3FFFF;
  return (u64)(64 | 1 << 30) << 32 | ((start >> 4) + (i >> 3) + (across >> 3 << 16));
}

// The text of the first 16, 32, 64 or 128 operands, and those operands.
#define BL_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define BL_THIRTY "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" BL_TEN(1) BL_TEN(2)
#define BL_SIXTY BL_THIRTY BL_TEN(3) BL_TEN(4) BL_TEN(5)
#define BL_TEXT_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define BL_TEXT_32 BL_THIRTY ",%30,%31"
#define BL_TEXT_64 BL_SIXTY ",%60,%61,%62,%63"
#define BL_TEXT_128 BL_SIXTY BL_TEN(6) BL_TEN(7) BL_TEN(8) BL_TEN(9) BL_TEN(10) BL_TEN(11) \
  ",%120,%121,%122,%123,%124,%125,%126,%127"
#define BL_SUMS_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define BL_SUMS_16(n) BL_SUMS_4(n), BL_SUMS_4(n + 4), BL_SUMS_4(n + 8), BL_SUMS_4(n + 12)
#define BL_SUMS_32(n) BL_SUMS_16(n), BL_SUMS_16(n + 16)
#define BL_SUMS_64(n) BL_SUMS_32(n), BL_SUMS_32(n + 32)
#define BL_SUMS_128(n) BL_SUMS_64(n), BL_SUMS_64(n + 64)
#define BL_WGMMA(T, N, count) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" BL_TEXT_##count "}, "
#define BL_GROUP_MMA(T, N, count, p, q, r, s, t, u, v) \
  template <int Down, int Across, int Fresh> \
  BL_INLINE void group_mma_##T(f32 (&sums)[count], u64 a, u64 b) { \
    asm volatile(BL_WGMMA(T, N, count) "%" #p ", %" #q ", %" #r ", 1, 1, %" #s ", %" #t ";" \
                 : BL_SUMS_##count(0) : "l"(a), "l"(b), "n"(1 - Fresh), "n"(Down), "n"(Across)); \
  } \
  template <int Down, int Across, int Fresh> \
  BL_INLINE void group_mma_##T(f32 (&sums)[count], Vector<i32, 4> a, u64 b) { \
    asm volatile(BL_WGMMA(T, N, count) "{%" #p ",%" #q ",%" #r ",%" #s "}, " \
                 "%" #t ", %" #u ", 1, 1, %" #v ";" \
                 : BL_SUMS_##count(0) \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b), \
                   "n"(1 - Fresh), "n"(Across)); \
  }
#define BL_GROUP_MMAS(T) \
  BL_GROUP_MMA(T, 32, 16, 16, 17, 18, 19, 20, 21, 22) \
  BL_GROUP_MMA(T, 64, 32, 32, 33, 34, 35, 36, 37, 38) \
  BL_GROUP_MMA(T, 128, 64, 64, 65, 66, 67, 68, 69, 70) \
  BL_GROUP_MMA(T, 256, 128, 128, 129, 130, 131, 132, 133, 134)
BL_GROUP_MMAS(f16)
BL_GROUP_MMAS(bf16)

BL_INLINE f32 widen_f16(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
#define BL_NARROW(T) \
  BL_INLINE T narrow_##T(f32 x) { \
    T y; \
    asm("cvt.rn." #T ".f32 %0, %1;" : "=h"(y) : "f"(x)); \
    return y; \
  }
BL_NARROW(f16)
#if !BL_TURING
BL_NARROW(bf16)
// Converting a pair runs at four times the rate, and leaves the first where an f32 has it.
BL_INLINE f32 round_bf16(f32 x) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
  return __uint_as_float(bits);
}
BL_INLINE f32 max_f32(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
BL_INLINE f32 min_f32(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif
// Within two units in the last place. A result that would be subnormal is 0.
BL_INLINE f32 exp2_f32(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
BL_INLINE f32 bl_reciprocal(f32 x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

#endif

#define bl_bitcast(T, x) bl_bits<T>(x)
#if BL_TURING  // it has no instructions for these, and the simulator has none at all
BL_INLINE f32 round_bf16(f32 x) {
  u32 bits = bl_bits<u32>(x), nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
  return bl_bits<f32>(x != x ? 0x7FFF0000 : nearest_even & 0xFFFF0000);
}
BL_INLINE bf16 narrow_bf16(f32 x) { return bl_bits<u32>(round_bf16(x)) >> 16; }
BL_INLINE f32 max_f32(f32 a, f32 b) { return a != a || a > b || (a == b && bl_bits<i32>(b) < 0) ? a : b; }
BL_INLINE f32 min_f32(f32 a, f32 b) { return a != a || a < b || (a == b && bl_bits<i32>(a) < 0) ? a : b; }
#endif
BL_INLINE f32 widen_bf16(bf16 x) { return bl_bits<f32>((u32)x << 16); }
BL_INLINE f32 round_f16(f32 x) { return widen_f16(narrow_f16(x)); }
// As in max.NaN.f32, -0 is less than 0.
BL_INLINE f64 max_f64(f64 a, f64 b) { return a != a || a > b || (a == b && bl_bits<i64>(b) < 0) ? a : b; }
BL_INLINE f64 min_f64(f64 a, f64 b) { return a != a || a < b || (a == b && bl_bits<i64>(a) < 0) ? a : b; }
BL_INLINE f32 sigmoid_f32(f32 x) {
  f32 e = expf(-fabsf(x));
  return (x < 0 ? e : 1) * bl_reciprocal(1 + e);
}
BL_INLINE f64 sigmoid_f64(f64 x) { f64 e = exp(-fabs(x)); return (x < 0 ? e : 1) / (1 + e); }

// Slot 0 points into the host's memory: at the code of a failed check, and at the running kernel.
BL_INLINE void bl_fail(const u64 *table, u32 code) { ((volatile u32 *)table[0])[0] = code; }
BL_INLINE void bl_announce(const u64 *table, u32 kernel) {
  if (blockIdx.x == 0 && threadIdx.x == 0) ((volatile u32 *)table[0])[1] = kernel;
}
