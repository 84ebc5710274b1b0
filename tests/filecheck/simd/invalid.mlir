// RUN: backlit-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{expected a flat memref, not memref<2x4xf32>}}
simd.kernel @k(%x: memref<2x4xf32>) tasks 1 {
}

// -----

// expected-error @+1 {{a kernel has 0 to 2^31 - 1 tasks}}
simd.kernel @k() tasks -1 {
}

// -----

simd.kernel @k() tasks 1 {
  // expected-error @+1 {{the result is i32, but its operands give i64}}
  %r = simd.worker : i32
}

// -----

simd.kernel @k() tasks 1 {
  // expected-error @+1 {{at most 1 MiB}}
  %r = simd.local : memref<1000000xf32>
}

// -----

simd.kernel @k(%x: memref<8xf32>) tasks 1 {
  %i = simd.task : i64
  // expected-error @+1 {{the data must be vector<4xf32>, not vector<4xi32>}}
  %r = simd.load %x[%i] : vector<4xi32>
}

// -----

simd.kernel @k(%x: memref<8xf32>) tasks 1 {
  %i = simd.task : i64
  // expected-error @+1 {{a vector has 2, 4, 8, 16, 32 or 64 lanes}}
  %r = simd.load %x[%i] : vector<3xf32>
}

// -----

simd.kernel @k(%x: memref<8xf32>) tasks 1 {
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{an index is an i32 or an i64, not f32}}
  %r = simd.load %x[%f] : f32
}

// -----

simd.kernel @k(%x: memref<8xf32>) tasks 1 {
  %i = simd.task : i64
  %v = simd.iota : vector<4xi32>
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{the mask must be i1, not vector<4xi32>}}
  simd.store %f to %x[%i] if %v
}

// -----

simd.kernel @k(%x: memref<8xf32>) tasks 1 {
  %i = simd.task : i64
  %v = simd.iota : vector<4xi32>
  // expected-error @+1 {{needs an i32 or i64 offset a lane}}
  %r = simd.gather %x[%i + %v] : vector<8xf32>
}

// -----

simd.kernel @k(%x: memref<8xf32>) tasks 1 {
  %i = simd.task : i64
  %v = simd.iota : vector<4xi32>
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{expected a vector, not f32}}
  simd.scatter %f to %x[%i + %v]
}

// -----

simd.kernel @k() tasks 1 {
  %i = simd.task : i64
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{expected a flat memref, not f32}}
  simd.prefetch %f[%i]
}

// -----

simd.kernel @k(%x: memref<8xf32>) tasks 1 {
  %i = simd.task : i64
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{only a vector can be streamed}}
  simd.stream %f to %x[%i]
}

// -----

simd.kernel @k() tasks 1 {
  // expected-error @+1 {{an error code is a positive}}
  simd.fail 0 "no error"
}

// -----

simd.kernel @k() tasks 1 {
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{the operand must be f64, not f32}}
  %r = simd.splat %f : vector<4xf64>
}

// -----

simd.kernel @k() tasks 1 {
  // expected-error @+1 {{lanes are numbered by integers}}
  %r = simd.iota : vector<4xf32>
}

// -----

simd.kernel @k() tasks 1 {
  // expected-error @+1 {{expected a signless integer}}
  %r = simd.iota : vector<4xui32>
}

// -----

simd.kernel @k() tasks 1 {
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{each lane needs one operand}}
  %r = simd.pack %f, %f : vector<4xf32>
}

// -----

simd.kernel @k() tasks 1 {
  %v = simd.iota : vector<4xi32>
  // expected-error @+1 {{there is no lane 4}}
  %r = simd.extract %v[4] : i32
}

// -----

simd.kernel @k() tasks 1 {
  %v = simd.iota : vector<4xi32>
  // expected-error @+1 {{there are 8 lanes}}
  %r = simd.shuffle %v, %v by [0, 8] : vector<2xi32>
}

// -----

simd.kernel @k() tasks 1 {
  %v = simd.iota : vector<4xi32>
  // expected-error @+1 {{a mask is a vector of i1}}
  %r = simd.any %v : i1
}

// -----

simd.kernel @k() tasks 1 {
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{'ult' is no comparison of f32}}
  %r = simd.compare ult %f, %f : i1
}

// -----

simd.kernel @k() tasks 1 {
  %v = simd.iota : vector<4xi32>
  // expected-error @+1 {{the mask must be vector<4xi1>}}
  %r = simd.select %v, %v, %v : vector<4xi32>
}

// -----

simd.kernel @k() tasks 1 {
  %d = arith.constant 1.0 : f64
  // expected-error @+1 {{f16 and bf16 convert to and from f32 alone}}
  %r = simd.convert %d : f64 -> f16
}

// -----

simd.kernel @k() tasks 1 {
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{compare with 0 instead}}
  %r = simd.convert %f : f32 -> i1
}

// -----

simd.kernel @k() tasks 1 {
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{'f8' is no 16-bit float}}
  %r = simd.round %f to f8 : f32
}

// -----

simd.kernel @k() tasks 1 {
  %f = arith.constant 1.0 : f32
  // expected-error @+1 {{needs (f32, f32), but has (f32)}}
  %r = simd.math fmod %f : f32
}
