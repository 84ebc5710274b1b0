/* 16-bit floats and f32 functions for backlit's C kernels.
 *
 * Each is written once, for N lanes; the scalar form is lane 0 of the 4-lane form. So a function
 * gives the same bits at every lane count. The polynomials are minimax fits, rounded to f32. */

/* Inside these functions V, I and U are N lanes of f32, i32 and u32. */
#define BL_LOCAL_TYPES(N) \
  typedef f32x##N V __attribute__((unused)); \
  typedef i32x##N I __attribute__((unused)); \
  typedef u32x##N U __attribute__((unused));
#define BL_ALL(x) ((x) - (V){0})
#define BL_WHERE(N, test, a, b) select_f32x##N(bl_convert(i1x##N, test), a, b)

/* The polynomial with these coefficients, highest first, at x. */
#define BL_POLYNOMIAL(N, x, ...) ({ \
    const f32 c[] = {__VA_ARGS__}; \
    V at = x, sum = BL_ALL(c[0]); \
    _Pragma("GCC unroll 16") \
    for (unsigned i = 1; i < sizeof c / sizeof *c; i++) sum = fma_f32x##N(sum, at, BL_ALL(c[i])); \
    sum; })

/* Adding this leaves the nearest integer in the low bits of an f32. */
#define BL_SHIFTER 0x1.8p23f

/* Declares n, the integer nearest x / ln 2, `shifted` with n + bias in its low bits, and
 * r = x - n ln 2. The high part of ln 2 is short, so that its product with n is exact even without
 * an FMA. */
#define BL_REDUCE_BY_LN2(N, x, bias) \
  V shifted = fma_f32x##N(x, BL_ALL(1.44269504f), BL_ALL(BL_SHIFTER + (bias))); \
  V n = shifted - (BL_SHIFTER + (bias)); \
  V r = fma_f32x##N(n, BL_ALL(-1.42860682e-6f), fma_f32x##N(n, BL_ALL(-0.693145751953125f), x))

/* exp(r) times a power of two, for the r of that reduction. */
#define BL_REDUCED_EXP(N, r, power) \
  BL_POLYNOMIAL(N, r, 0.00138198247f * power, 0.00836868677f * power, 0.0416682772f * power, \
                0.166665211f * power, 0.49999994f * power, power, power)

/* Widening converts lanes in halves in GCC 12, where one instruction would do. */
#define BL_WIDEN(N, BYTES, instruction, portable) \
  BL_IF_X86(BL_IF_REGISTER_##BYTES(({ U wide; __asm__(instruction " %1, %0" : "=v"(wide) : "v"(BL_PADDED(N, x))); wide; }), portable), portable)
/* Four lanes fill half a register. Through a wider union they would pass through memory, and stall. */
#define BL_PADDED(N, x) \
  __builtin_choose_expr(N == 4, ((u64 __attribute__((vector_size(16)))){bl_bitcast(u64, x)}), x)

#define BL_HALVES(N, BYTES) \
  BL_INLINE f32x##N widen_bf16x##N(bf16x##N x) { \
    BL_LOCAL_TYPES(N) \
    return (V)(BL_WIDEN(N, BYTES, "vpmovzxwd", bl_convert(U, x)) << 16); \
  } \
  BL_INLINE f32x##N round_bf16x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    U nearest = (U)x + 0x7fff + ((U)x >> 16 & 1); \
    return (V)((U)BL_WHERE(N, x != x, BL_ALL(NAN), (V)nearest) & 0xffff0000); \
  } \
  BL_INLINE bf16x##N narrow_bf16x##N(f32x##N x) { \
    return bl_convert(bf16x##N, (u32x##N)round_bf16x##N(x) >> 16); \
  } \
  BL_INLINE f32x##N widen_f16x##N(f16x##N x) { \
    BL_LOCAL_TYPES(N) \
    return (V)BL_WIDEN(N, BYTES, "vcvtph2ps", ({ \
      U bits = bl_convert(U, x), size = (bits & 0x7fff) << 13; \
      U finite = (U)((V)size * 0x1p112f); \
      finite | ((U)((I)size >= 0x0f800000) & 0x7f800000) | (bits & 0x8000) << 16; })); \
  } \
  BL_INLINE f16x##N narrow_f16x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    BL_IF_X86_REGISTER(BYTES, ({ \
      union { f16x##N some; u16 __attribute__((vector_size(N < 8 ? 16 : 2 * N))) all; } r; \
      __asm__("vcvtps2ph $8, %1, %0" : "=v"(r.all) : "v"(x)); \
      return r.some; }), ); \
    V size = fabs_f32x##N(x); \
    U normal = ((U)size - (112 << 23) + 0xfff + ((U)size >> 13 & 1)) >> 13; \
    U subnormal = (U)(size + 0.5f) - 0x3f000000; \
    V bits = BL_WHERE(N, size < 0x1p-14f, (V)subnormal, (V)normal); \
    bits = BL_WHERE(N, size < 0x1p16f, bits, (V)(((U)(x != x) & 0x200) | 0x7c00)); \
    return bl_convert(f16x##N, (U)bits | ((U)x >> 16 & 0x8000)); \
  } \
  BL_INLINE f32x##N round_f16x##N(f32x##N x) { return widen_f16x##N(narrow_f16x##N(x)); }

#define BL_EXPONENTIALS(N, BYTES) \
  /* exp(x) = 2^n exp(r). 2^n may be no f32, so it is two factors. The result is rounded once. \
   * Where it is 0, as under a mask, so is exp(r): an underflow takes Intel's cores 150 cycles. */ \
  BL_INLINE f32x##N exp_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    x = below_f32x##N(BL_ALL(90.0f), above_f32x##N(BL_ALL(-160.0f), x)); \
    BL_REDUCE_BY_LN2(N, x, 254); \
    V y = BL_REDUCED_EXP(N, r, 1.0f), least = BL_ALL(-104.0f); \
    BL_IF_AVX512(BL_IF_REGISTER_##BYTES(u16 k; \
        __asm__("vcmpnltps %2, %1, %0" : "=k"(k) : "v"(x), "v"(least)); \
        __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(y) : "v"(y), "v"(n), "Yk"(k)); \
        return y, ), ); \
    y = (V)((I)y & ~(x < least)); \
    U half = (U)shifted >> 1 << 23; \
    return y * (V)half * (V)(((U)shifted << 23) - half); \
  } \
  /* For x in [-120, 0], one of the factors is a constant, and part of the polynomial. */ \
  BL_INLINE f32x##N decay_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    BL_REDUCE_BY_LN2(N, x, 127 + 49); \
    return BL_REDUCED_EXP(N, r, 0x1p-49f) * (V)((U)shifted << 23); \
  } \
  /* expm1(x) / 2 = 2^(n-1) expm1(r) + (2^(n-1) - 1/2), for x in [-20, 89]. */ \
  BL_INLINE f32x##N half_expm1_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    BL_REDUCE_BY_LN2(N, x, 126); \
    V tail = BL_POLYNOMIAL(N, r, 0.00138706958f, 0.00836627185f, 0.0416674353f, 0.166665465f, \
                           0.49999997f); \
    V scale = (V)((U)shifted << 23); \
    return fma_f32x##N(scale, fma_f32x##N(r * r, tail, r), scale - 0.5f); \
  } \
  BL_INLINE f32x##N expm1_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    V bounded = below_f32x##N(BL_ALL(89.0f), above_f32x##N(BL_ALL(-20.0f), x)); \
    return BL_WHERE(N, fabs_f32x##N(x) < 0x1p-25f, x, half_expm1_f32x##N(bounded) * 2.0f); \
  } \
  /* tanh(x) = expm1(2x) / (expm1(2x) + 2), which never passes 1. */ \
  BL_INLINE f32x##N tanh_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    V size = below_f32x##N(BL_ALL(10.0f), fabs_f32x##N(x)), h = half_expm1_f32x##N(size + size); \
    return copysign_f32x##N(h / (h + 1.0f), x); \
  } \
  BL_INLINE f32x##N sigmoid_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    V e = decay_f32x##N(above_f32x##N(BL_ALL(-120.0f), -fabs_f32x##N(x))); \
    return BL_WHERE(N, x < 0.0f, e, BL_ALL(1.0f)) / (e + 1.0f); \
  } \
  /* Below 1, x + x P(x^2); above, 1 - 2^Q(x - 1) / 8. */ \
  BL_INLINE f32x##N erf_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    V size = below_f32x##N(BL_ALL(4.0f), fabs_f32x##N(x)); \
    V p = BL_POLYNOMIAL(N, size * size, 7.80690316e-05f, -0.00079978531f, 0.0051871622f, \
                        -0.0268533472f, 0.112835787f, -0.37612626f, 0.128379166f); \
    V q = BL_POLYNOMIAL(N, size - 1.0f, -0.00166025164f, 0.0130236512f, -0.0591901019f, \
                        -1.21651828f, -3.80721259f, 0.331583172f); \
    /* The low bits of `shifted` are the sign and the exponent of -2^n, for the n nearest q. */ \
    V shifted = q + (BL_SHIFTER + 383), r = q - (shifted - (BL_SHIFTER + 383)); \
    V eighth = BL_POLYNOMIAL(N, r, 0.000165870675f, 0.00120891223f, 0.00693838857f, \
                             0.0300278086f, 0.0866433755f, 0.125f); \
    V above = fma_f32x##N((V)((U)shifted << 23), eighth, BL_ALL(1.0f)); \
    V y = BL_WHERE(N, size >= 1.0f, above, fma_f32x##N(size, p, size)); \
    return copysign_f32x##N(y, x); \
  } \
  /* erfc(x) = exp(-x^2) t P(t - 1/2) with t = 2 / (2 + x). x^2 is a rounded square and its error. */ \
  BL_INLINE f32x##N erfc_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    V size = below_f32x##N(BL_ALL(10.1f), fabs_f32x##N(x)), t = 2.0f / (2.0f + size); \
    V p = t * BL_POLYNOMIAL(N, t - 0.5f, 0.0116301021f, -0.0677917823f, 0.0467613153f, \
                            0.0973616466f, -0.103015855f, -0.172018647f, 0.145747215f, \
                            0.558942795f, 0.68716085f, 0.510791361f); \
    V square = size * size, high = (V)((U)size & 0xfffff000), low = size - high; \
    V error = fma_f32x##N(low, size + high, fma_f32x##N(high, high, -square)); \
    V y = fma_f32x##N(-error, p, p) * decay_f32x##N(-square); \
    return BL_WHERE(N, x < 0.0f, 2.0f - y, y); \
  }

#define BL_LOGARITHMS(N, BYTES) \
  /* log(x) + small = e ln 2 + log(1 + f) + small, with 1 + f in [sqrt(1/2), sqrt(2)). */ \
  BL_INLINE f32x##N log_plus_f32x##N(f32x##N x, f32x##N small) { \
    BL_LOCAL_TYPES(N) \
    U bits = (U)BL_WHERE(N, x < 0x1p-126f, (V)((U)(x * 0x1p23f) - (23 << 23)), x) - 0x3f3504f3; \
    V e = bl_convert(V, (I)bits >> 23), f = (V)((bits & 0x7fffff) + 0x3f3504f3) - 1.0f; \
    V p = BL_POLYNOMIAL(N, f, -0.0762317032f, 0.129147291f, -0.132475004f, 0.141805962f, \
                        -0.166084304f, 0.200020134f, -0.250016093f, 0.333333254f, -0.499999881f); \
    V rest = fma_f32x##N(f * f, p, fma_f32x##N(e, BL_ALL(1.42860682e-6f), small)); \
    V y = fma_f32x##N(e, BL_ALL(0.693145751953125f), f + rest); \
    y = BL_WHERE(N, x < INFINITY, y, x); \
    return BL_WHERE(N, x > 0.0f, y, BL_WHERE(N, x == 0.0f, BL_ALL(-INFINITY), BL_ALL(NAN))); \
  } \
  BL_INLINE f32x##N log_f32x##N(f32x##N x) { return log_plus_f32x##N(x, (f32x##N){0}); } \
  /* log1p(x) = log(u) + (x - (u - 1)) / u, where u is 1 + x rounded. */ \
  BL_INLINE f32x##N log1p_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    V u = x + 1.0f; \
    return BL_WHERE(N, u == 1.0f, x, log_plus_f32x##N(u, (x - (u - 1.0f)) / u)); \
  }

/* pow(x, y) = 2^t with t = y log2 |x|. It is worked out in f64, so a power that is an f32 is exact. */
#define BL_POWERS(N, BYTES) \
  BL_INLINE f32x##N pow_f32x##N(f32x##N x, f32x##N y) { \
    BL_LOCAL_TYPES(N) \
    typedef f64x##N W; \
    V size = fabs_f32x##N(x); \
    V finite = below_f32x##N(BL_ALL(0x1p127f), above_f32x##N(BL_ALL(-0x1p127f), y)); \
    U bits = (U)BL_WHERE(N, size < 0x1p-126f, (V)((U)(size * 0x1p23f) - (23 << 23)), size) - 0x3f3504f3; \
    /* |x| = 2^e m. For 0 and infinity, e is so far out that no y but 0 brings it back. */ \
    W e = bl_convert(W, bl_convert(V, (I)bits >> 23)), m = bl_convert(W, (V)((bits & 0x7fffff) + 0x3f3504f3)); \
    e += bl_convert(W, BL_WHERE(N, size == 0.0f, BL_ALL(-1.0f), (V)((size == INFINITY) & 0x3f800000))) * 1e60; \
    /* ln m = 2 artanh(s), and exp(r), by their series. */ \
    W s = (m - 1.0) / (m + 1.0), square = s * s, series = square * (1.0 / 13) + 1.0 / 11; \
    _Pragma("GCC unroll 8") for (int k = 9; k > 0; k -= 2) series = series * square + 1.0 / k; \
    W t = bl_convert(W, finite) * (e + s * series * 2.8853900817779268); \
    W shifted = t + (0x1.8p52 + 1023), r = (t - (shifted - (0x1.8p52 + 1023))) * 0.6931471805599453; \
    f64 factor = 1.0 / 362880; \
    W power = factor - (W){0}; \
    _Pragma("GCC unroll 16") for (int k = 9; k > 0; k--) power = power * r + (factor *= k); \
    V z = bl_convert(V, power * (W)((u64x##N)shifted << 52)), rough = bl_convert(V, t); \
    z = BL_WHERE(N, rough > 200.0f, BL_ALL(INFINITY), BL_WHERE(N, rough < -200.0f, (V){0}, z)); \
    I is_whole = rint_f32x##N(finite) == finite; \
    I is_odd = is_whole & (rint_f32x##N(finite * 0.5f) * 2.0f != finite); \
    z = (V)((U)z | ((U)x & (U)is_odd & 0x80000000)); \
    I is_undefined = (x != x) | (y != y) | ((x < 0.0f) & (x > -INFINITY) & ~is_whole); \
    return BL_WHERE(N, (y == 0.0f) | (x == 1.0f), BL_ALL(1.0f), BL_WHERE(N, is_undefined, BL_ALL(NAN), z)); \
  }

/* x = n pi/2 + r; the quadrant, n + quarter_turns, picks +-sin(r) or +-cos(r). libm takes the
 * arguments that three terms of pi/2 cannot reduce, which is all of them without an FMA. */
#define BL_SINUSOID(N, name, quarter_turns) \
  BL_INLINE f32x##N name##_f32x##N(f32x##N x) { \
    BL_LOCAL_TYPES(N) \
    V shifted = fma_f32x##N(x, BL_ALL(0.636619772f), BL_ALL(BL_SHIFTER)), n = shifted - BL_SHIFTER; \
    V r = fma_f32x##N(n, BL_ALL(-0x1.921fb6p+0f), x); \
    r = fma_f32x##N(n, BL_ALL(0x1.ee59dap-50f), fma_f32x##N(n, BL_ALL(0x1.777a5cp-25f), r)); \
    V s = r * r; \
    V sine = fma_f32x##N(r * s, BL_POLYNOMIAL(N, s, -0.000195067958f, 0.00833210163f, -0.166666538f), r); \
    V cosine = BL_POLYNOMIAL(N, s, 2.44300882e-05f, -0.00138872978f, 0.0416666456f, -0.5f, 1.0f); \
    U quadrant = (U)shifted + quarter_turns; \
    V y = BL_WHERE(N, (I)(quadrant & 1) == 1, cosine, BL_WHERE(N, x == 0.0f, x, sine)); \
    y = (V)((U)y ^ (quadrant & 2) << 30); \
    i1x##N far = bl_convert(i1x##N, fabs_f32x##N(x) > BL_IF_FMA(65536.0f, -1.0f)); \
    if (__builtin_expect(any_i1x##N(far), 0)) y = select_f32x##N(far, bl_each1(V, __builtin_##name##f, x), y); \
    return y; \
  }

#define BL_SINUSOIDS(N, BYTES) BL_SINUSOID(N, sin, 0) BL_SINUSOID(N, cos, 1)

#define BL_SCALAR(To, name, From) BL_INLINE To name(From x) { return name##x4(splat_##From##x4(x))[0]; }
#define BL_SCALAR_OF_TWO(name) \
  BL_INLINE f32 name(f32 x, f32 y) { return name##x4(splat_f32x4(x), splat_f32x4(y))[0]; }

BL_INLINE f64 sigmoid_f64(f64 x) {
  f64 e = __builtin_exp(-__builtin_fabs(x));
  return (x < 0 ? e : 1) / (1 + e);
}

#if defined(__AVX512VNNI__)
#define BL_DOT_PAIRS __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#else
#define BL_DOT_PAIRS __asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); sums += (__typeof__(sums))a
#endif

#if defined(__AVX512BF16__)
#define BL_DOT_BF16_PAIRS __asm__("vdpbf16ps %2, %1, %0" : "+v"(from) : "v"(a), "v"(b)); return from
#else
#define BL_DOT_BF16_PAIRS
#endif

/* For each lane, `from` plus the products of the low and of the high 16 bits: integers, or bf16. */
#define BL_PAIRS(N, BYTES) \
  BL_INLINE i32x##N dot_pairs_i32x##N(i32x##N a, i32x##N b, i32x##N from) { \
    u32x##N sums = (u32x##N)from; \
    BL_IF_X86_REGISTER(BYTES, BL_DOT_PAIRS; return (i32x##N)sums, ); \
    sums += (u32x##N)((a << 16 >> 16) * (b << 16 >> 16)) + (u32x##N)((a >> 16) * (b >> 16)); \
    return (i32x##N)sums; \
  } \
  BL_INLINE f32x##N dot_pairs_f32x##N(i32x##N a, i32x##N b, f32x##N from) { \
    BL_IF_X86_REGISTER(BYTES, BL_DOT_BF16_PAIRS, ); \
    from = fma_f32x##N((f32x##N)(a & ~0xffff), (f32x##N)(b & ~0xffff), from); \
    return fma_f32x##N((f32x##N)(a << 16), (f32x##N)(b << 16), from); \
  }
