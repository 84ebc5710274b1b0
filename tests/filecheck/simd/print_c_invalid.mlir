// RUN: backlit-opt %s -t c --split-input-file --verify-diagnostics

// expected-error @+1 {{cannot be the name of a C function}}
simd.kernel @"k(){} void f"() tasks 1 {
}

// -----

simd.kernel @k() tasks 1 {
  %i = simd.task : i64
  // expected-error @+1 {{'arith.floordivsi' has no form in C}}
  %r = arith.floordivsi %i, %i : i64
}

// -----

simd.kernel @k(%x: memref<8xf16>) tasks 1 {
  %i = simd.task : i64
  %h = simd.load %x[%i] : f16
  // expected-error @+1 {{a kernel does no arithmetic in f16}}
  %r = arith.addf %h, %h : f16
}
