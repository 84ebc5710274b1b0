// RUN: backlit-opt %s -p autodiff | filecheck %s
// RUN: backlit-run %s --target cpu --check | filecheck %s --check-prefix=VALUES

// The gradient is the op's own rule, not that of its expansion.
// CHECK:      smooth.softplus %x : tensor<3xf32>
// CHECK-NEXT: ten.reduce add
// CHECK:      ten.sigmoid %x
// CHECK-NOT:  ten.abs

// VALUES: result1: float32[3] = [0, 0.5, 1]
// VALUES: check passed
func.func @main() -> (tensor<f32>, tensor<3xf32>) {
  %x = ten.constant [-200.0, 0.0, 200.0] : tensor<3xf32>
  %y = smooth.softplus %x : tensor<3xf32>
  %sum = ten.reduce add %y over [0] : tensor<f32>
  %dx = grad.of %sum wrt %x : tensor<3xf32>
  func.return %sum, %dx : tensor<f32>, tensor<3xf32>
}
