// RUN: not backlit-opt %s --split-input-file 2>&1 | filecheck %s --strict-whitespace

// An error shows its place, its line and a caret. Later pieces keep the file's line numbers.
// CHECK:      diagnostics.mlir:8:3: error: 'ten.add' needs {{.*}}(tensor<2xf32>, tensor<3xf32>)
// CHECK-NEXT: {{^}}  %sum = ten.add %x, %y : tensor<2xf32>
// CHECK-NEXT: {{^}}  ^
func.func @mismatch(%x: tensor<2xf32>, %y: tensor<3xf32>) {
  %sum = ten.add %x, %y : tensor<2xf32>
  return
}

// -----

// CHECK:      diagnostics.mlir:18:8: error: unknown op 'ten.tanhh'; did you mean 'ten.tanh'?
// CHECK-NEXT: ten.tanhh
// CHECK-NEXT: {{^}}       ^
func.func @misspelled(%x: tensor<2xf32>) {
  %y = ten.tanhh %x : tensor<2xf32>
  return
}

// -----

// CHECK: diagnostics.mlir:26:18: error: %y is used before its definition
func.func @too_early(%x: tensor<2xf32>) {
  %z = "ten.neg"(%y) : (tensor<2xf32>) -> tensor<2xf32>
  %y = ten.neg %x : tensor<2xf32>
  return
}

// -----

// A fault in the text is shown in the text, wherever the op says that it came from.
// CHECK: diagnostics.mlir:36:3: error: {{.*}}does not end with a return
func.func @unfinished(%x: tensor<2xf32>) {
  %y = ten.neg %x : tensor<2xf32> loc("model.py":3:1)
}

// -----

// CHECK: diagnostics.mlir:43:15: error: 'func.return' takes %x as tensor<3xf32>, but it is tensor<2xf32>
func.func @wrong_type(%x: tensor<2xf32>) -> tensor<3xf32> {
  func.return %x : tensor<3xf32>
}
