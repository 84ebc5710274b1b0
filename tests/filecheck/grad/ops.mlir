// RUN: %roundtrip

// CHECK-LABEL: @requests
// CHECK-NEXT: %v = grad.variable %x : tensor<3xf32>
// CHECK-NEXT: %s = grad.stop %v : tensor<3xf32>
// CHECK-NEXT: %dx, %dl = grad.of %l wrt %x, %l : tensor<3xf32>, tensor<f32>
// CHECK-NEXT: %dv = grad.of %s, %l given %x, %dl wrt %v : tensor<3xf32>
func.func @requests(%x: tensor<3xf32>, %l: tensor<f32>) {
  %v = grad.variable %x : tensor<3xf32>
  %s = grad.stop %v : tensor<3xf32>
  %dx, %dl = grad.of %l wrt %x, %l : tensor<3xf32>, tensor<f32>
  %dv = grad.of %s, %l given %x, %dl wrt %v : tensor<3xf32>
  return
}

// CHECK-LABEL: @regions
// CHECK-NEXT: %c = grad.checkpoint (%a = %x, %b = %n) {
// CHECK-NEXT:   ten.yield %a
// CHECK-NEXT: } : tensor<3xf32>
// CHECK-NEXT: %y, %kept = grad.custom (%p = %x, %q = %n) {
// CHECK-NEXT:   ten.yield %p, %q
// CHECK-NEXT: } wrt [0] saves 1 {
// CHECK-NEXT: ^{{.*}}%dy: tensor<3xf32>):
// CHECK-NEXT:   ten.yield %dy
// CHECK-NEXT: } : tensor<3xf32>, tensor<i32>
func.func @regions(%x: tensor<3xf32>, %n: tensor<i32>) {
  %c = grad.checkpoint (%a = %x, %b = %n) { ten.yield %a } : tensor<3xf32>
  %y, %kept = grad.custom (%p = %x, %q = %n) { ten.yield %p, %q } wrt [0] saves 1 {
  ^rule(%0: tensor<3xf32>, %1: tensor<i32>, %2: tensor<3xf32>, %3: tensor<i32>, %dy: tensor<3xf32>):
    ten.yield %dy
  } : tensor<3xf32>, tensor<i32>
  return
}

// CHECK: grad.rule @f by @df wrt [0, 2] {limit = 2 : i64}
grad.rule @f by @df wrt [0, 2] {limit = 2}

// CHECK: %limit = grad.attribute "limit" : tensor<3xf32>
func.func private @df() {
  %limit = grad.attribute "limit" : tensor<3xf32>
  return
}
