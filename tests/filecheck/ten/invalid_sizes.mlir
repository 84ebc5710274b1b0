// RUN: backlit-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{the dim 't' is not declared}}
func.func @f(%x: tensor<{t}xf32>) {
  return
}

// -----

// expected-error @+1 {{needs 0 <= min <= max}}
#t = #ten.dim<9 to 8>

// -----

#t = #ten.dim<1 to 8>
// expected-error @+1 {{declared twice}}
#t = #ten.dim<1 to 9>

// -----

#t = #ten.dim<1 to 8>
// expected-error @+1 {{cannot divide by 0}}
func.func @f(%x: tensor<{t floordiv 0}xf32>) {
  return
}

// -----

#t = #ten.dim<1 to 8>
func.func @f(%x: tensor<{t}xf32>) {
  // expected-error @+1 {{may be negative (t is from 1 to 8)}}
  %r = ten.iota along 0 : tensor<{t - 2}xi32>
  return
}

// -----

#t = #ten.dim<1 to 8>
func.func @f(%x: tensor<{t}xf32>) {
  // expected-error @+1 {{in every call (t is from 1 to 8)}}
  %r = ten.slice %x from [0] to [2] step [1] : tensor<2xf32>
  return
}

// -----

#t = #ten.dim<1 to 8>
func.func @f(%x: tensor<{t}xf32>) {
  // expected-error @+1 {{the sizes differ}}
  %r = ten.reshape %x : tensor<8xf32>
  return
}

// -----

#t = #ten.dim<1 to 8>
func.func @f(%x: tensor<{t}xf32>) {
  // expected-error @+1 {{may differ between them}}
  %r = ten.all_reduce sum %x : tensor<{t}xf32>
  return
}

// -----

#t = #ten.dim<1 to 8>
kern.kernel @a_schedule_is_fixed(%x: memref<64xf32>) -> (%y: memref<64xf32>) {
  // expected-error @+1 {{expected integer}}
  kern.nest (i: 64) schedule cells(lanes = {t}) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}
