// RUN: backlit-opt %s | backlit-opt - -p expand-shares | backlit-opt - | filecheck %s

// CHECK: host.ranks = 4

// A gather sinks to its first use, and takes the permute along. Its padding is cut off.
// CHECK-LABEL: @gather
// CHECK:       %h = ten.contract
// CHECK:       %[[ROWS:\w+]] = ten.exchange %{{\w+}} among 4 repeatable of "the shares of f32[3, 5] (number 0) as bf16" : tensor<4xbf16> -> tensor<4x4xbf16>
// CHECK:       ten.slice {{.*}} -> tensor<15xbf16>
// CHECK:       ten.permute
// CHECK-NEXT:  %y = ten.contract
func.func @gather(%share: tensor<1x4xf32>, %x: tensor<5x5xf32>) -> tensor<5x3xf32> {
  %w = ten.all_gather %share among 4 wire bf16 : tensor<1x4xf32> -> tensor<3x5xf32>
  %t = ten.permute %w by [1, 0] : tensor<5x3xf32>
  %h = ten.contract "ij,jk->ik" %x, %x : tensor<5x5xf32>
  %y = ten.contract "ij,jk->ik" %h, %t : tensor<5x3xf32>
  return %y : tensor<5x3xf32>
}

// A scatter leaves as soon as its input is made, and is summed two products later.
// CHECK-LABEL: @scatter
// CHECK:       %g = ten.contract
// CHECK:       ten.exchange %{{\w+}} among 4 scatter {{.*}} -> tensor<4x16xf32>
// CHECK-NEXT:  %a = ten.contract
// CHECK-NEXT:  %b = ten.contract
// CHECK-COUNT-3: ten.add {{.*}} : tensor<16xf32>
// CHECK:       ten.barrier
// CHECK-NEXT:  %c = ten.contract
func.func @scatter(%x: tensor<8x8xf32>) -> (tensor<2x8xf32>, tensor<8x8xf32>) {
  %g = ten.contract "ij,jk->ik" %x, %x : tensor<8x8xf32>
  %a = ten.contract "ij,jk->ik" %g, %x : tensor<8x8xf32>
  %b = ten.contract "ij,jk->ik" %a, %x : tensor<8x8xf32>
  %c = ten.contract "ij,jk->ik" %b, %x : tensor<8x8xf32>
  %share = ten.reduce_scatter mean %g among 4 : tensor<8x8xf32> -> tensor<2x8xf32>
  return %share, %c : tensor<2x8xf32>, tensor<8x8xf32>
}
