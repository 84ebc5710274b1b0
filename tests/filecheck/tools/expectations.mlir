// RUN: not backlit-opt %s --split-input-file --verify-diagnostics 2>&1 | filecheck %s

// --verify-diagnostics fails both ways, and says nothing of a piece whose expectation is met.
// CHECK-NOT: mlir:{{[67]}}:
func.func @met(%x: tensor<2xi1>) {
  // expected-error-re @below {{needs {{.*}} elements}}
  %y = ten.exp %x : tensor<2xi1>
  return
}

// -----

// CHECK: expectations.mlir:15:6: error: expected error "no such fault" was not produced
func.func @not_produced(%x: tensor<2xf32>) {
  // expected-error @+1 {{no such fault}}
  %y = ten.exp %x : tensor<2xf32>
  return
}

// -----

// CHECK: expectations.mlir:25:3: error: unexpected error: 'ten.exp' needs float elements
// CHECK: expectations.mlir:26:13: error: expected error "needs float" was not produced
func.func @on_another_line(%x: tensor<2xi1>) {
  %y = ten.exp %x : tensor<2xi1>
  return // expected-error {{needs float}}
}
