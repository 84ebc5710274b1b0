// RUN: backlit-opt %s -p 'set-target{kind=cuda},pad-products' | filecheck %s
// RUN: backlit-opt %s -p 'set-target{kind=cpu},pad-products' | filecheck %s --check-prefix=CPU

// CPU-NOT: ten.pad

// An axis that is contiguous in any of the three tensors grows, wherever it stands.
// Two products share the padded copy of an operand.
// CHECK-LABEL: @odd_rows
// CHECK:       %[[G:\w+]] = ten.pad %g with {{.*}} high [0, 7]
// CHECK:       %[[W:\w+]] = ten.pad %w with {{.*}} high [7, 0]
// CHECK-NEXT:  ten.contract "mv,vd->md" %[[G]], %[[W]]
// CHECK-NEXT:  %[[P:\w+]] = ten.contract "mv,md->vd" %[[G]], %x
// CHECK-NEXT:  ten.slice %[[P]] {{.*}} -> tensor<1001x512xbf16>
func.func @odd_rows(%g: tensor<300x1001xbf16>, %w: tensor<1001x512xbf16>, %x: tensor<300x512xbf16>)
    -> (tensor<300x512xbf16>, tensor<1001x512xbf16>) {
  %dx = ten.contract "mv,vd->md" %g, %w : tensor<300x512xbf16>
  %dw = ten.contract "mv,md->vd" %g, %x : tensor<1001x512xbf16>
  func.return %dx, %dw : tensor<300x512xbf16>, tensor<1001x512xbf16>
}

// With few rows, the copy would cost more than the product.
// CHECK-LABEL: @skinny
// CHECK-NOT:   ten.pad
func.func @skinny(%g: tensor<4x1001xbf16>, %w: tensor<1001x512xbf16>) -> tensor<4x512xbf16> {
  %y = ten.contract "mv,vd->md" %g, %w : tensor<4x512xbf16>
  func.return %y : tensor<4x512xbf16>
}
