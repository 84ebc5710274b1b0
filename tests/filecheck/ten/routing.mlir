// RUN: backlit-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: ten.argsort %x along 0 : tensor<6x4xf32> -> tensor<6x4xi64>
// CHECK: ten.argsort %x along 1 descending : tensor<6x4xf32> -> tensor<6x2xi64>
// CHECK: ten.ragged_dot %x, %w by %sizes tf32 : {{.*}} -> tensor<6x5xf32>
// CHECK: ten.ragged_dot %x, %y by %sizes outer : {{.*}} -> tensor<3x4x5xf32>
func.func @f(%x: tensor<6x4xf32>, %w: tensor<3x4x5xf32>, %sizes: tensor<3xi32>) {
  %order = ten.argsort %x along 0 : tensor<6x4xi64>
  %best = ten.argsort %x along 1 descending : tensor<6x2xi64>
  %y = ten.ragged_dot %x, %w by %sizes tf32 : tensor<6x5xf32>
  %dw = ten.ragged_dot %x, %y by %sizes outer : tensor<3x4x5xf32>
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>) {
  // expected-error @+1 {{cannot take 5 of the 4 elements along axis 1}}
  %r = ten.argsort %x along 1 : tensor<6x5xi64>
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>, %w: tensor<3x4x5xf32>, %sizes: tensor<2xi32>) {
  // expected-error @+1 {{their shapes must be [m, k], [g, k, n] and [g]}}
  %r = ten.ragged_dot %x, %w by %sizes : tensor<6x5xf32>
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>, %w: tensor<3x4x5xf32>, %sizes: tensor<3xf32>) {
  // expected-error @+1 {{the sizes must be integers}}
  %r = ten.ragged_dot %x, %w by %sizes : tensor<6x5xf32>
  return
}
