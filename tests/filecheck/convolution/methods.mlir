// RUN: backlit-opt %s | backlit-opt - -p lower-convolutions | backlit-opt - | filecheck %s --check-prefixes=CHECK,FAST
// RUN: backlit-opt %s -p 'lower-convolutions{winograd=false}' | filecheck %s --check-prefixes=CHECK,DIRECT

// Winograd's F(4, 3): three transforms around one batched product, and the sum that mends it.
// CHECK-LABEL: @dense
// FAST:        ten.transform {{.*}} -> tensor<8x16x6x1x96xf32>
// FAST:        ten.transform {{.*}} -> tensor<1x96x6x96xf32>
// FAST:        ten.contract
// FAST:        ten.transform {{.*}} -> tensor<8x16x4x1x96xf32>
// FAST:        ten.compute {{.*}} add (c: 96, k0: 3)
// DIRECT-NOT:  ten.transform
// DIRECT:      ten.compute {{.*}} add (c: 96, k0: 3)
func.func @dense(%x: tensor<8x64x96xf32>, %w: tensor<96x96x3xf32>) -> tensor<8x64x96xf32> {
  %y = ten.conv output of %x, %w stride [1] dilation [1] low [1] groups 1 channels_last : tensor<8x64x96xf32>
  func.return %y : tensor<8x64x96xf32>
}

// Under a stride of 2, the even pixels meet one tap of three, and the odd ones two.
// CHECK-LABEL: @depthwise_gradient
// CHECK:       ten.compute (n: 2, h0: 8, g: 16, c: 1) add (o: 1, k0: 1)
// CHECK:       ten.compute (n: 2, h0: 8, g: 16, c: 1) add (o: 1, k0: 2)
// CHECK:       ten.concat
func.func @depthwise_gradient(%w: tensor<16x1x3xf32>, %dy: tensor<2x8x16xf32>) -> tensor<2x16x16xf32> {
  %dx = ten.conv input of %w, %dy stride [2] dilation [1] low [1] groups 16 channels_last : tensor<2x16x16xf32>
  func.return %dx : tensor<2x16x16xf32>
}
