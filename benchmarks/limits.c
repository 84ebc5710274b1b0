// Loops that reach one core's limits. machine.py runs them on every thread at once.

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
// More independent sums than the FMA units' count times their latency, and fewer than registers.
#if defined(__AVX512F__) || defined(__aarch64__)
#define SUMS 24
#else
#define SUMS 12
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

// Returns the number of floating-point operations that it did.
double multiply_add(long rounds, float *data) {
  vector *memory = (vector *)data, scale = memory[SUMS], shift = memory[SUMS + 1], sums[SUMS];
#pragma GCC unroll 24
  for (int i = 0; i < SUMS; i++) sums[i] = memory[i];
  for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * scale + shift;
  }
#pragma GCC unroll 24
  for (int i = 0; i < SUMS; i++) memory[i] = sums[i];
  return 2.0 * LANES * SUMS * rounds;
}

// Reads `data` as eight streams, which is faster than one. Returns the number of bytes.
double scan(long count, float *data) {
  long length = count / 8 / LANES - 37;  // so that the streams fall into different cache sets
  vector *x = (vector *)data, sums[8] = {0};
  for (long i = 0; i < length; i++) {
#pragma GCC unroll 8
    for (int stream = 0; stream < 8; stream++) sums[stream] += x[stream * length + i];
  }
  for (int stream = 0; stream < 8; stream++) x[stream] = sums[stream] / (float)length;
  return 8.0 * sizeof(vector) * length;
}

// Reads both halves of `data` and writes the first. Returns the number of bytes that it moved.
double stream(long count, float *data) {
  long half = count / 2 / LANES;
  vector *x = (vector *)data, *y = x + half;
  for (long i = 0; i < half; i++) x[i] = 0.5f * x[i] + y[i];
  return 3.0 * sizeof(vector) * half;
}
