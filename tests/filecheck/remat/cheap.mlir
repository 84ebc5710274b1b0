// RUN: backlit-opt %s -p remat | filecheck %s

// Two values wait across three matmuls. Keeping their one source is cheaper than keeping both.
// CHECK:      %d = ten.contract
// CHECK-NEXT: %[[Z:\w+]], %{{\w+}} = ten.barrier %z, %c
// CHECK-NEXT: %[[T:\w+]] = ten.tanh %[[Z]]
// CHECK-NEXT: ten.mul %d, %[[T]]
// CHECK-NEXT: %[[E:\w+]] = ten.exp %[[Z]]
// CHECK-NEXT: ten.mul %{{\w+}}, %[[E]]
func.func @main(%x: tensor<64x8xf32>, %w: tensor<8x8xf32>) -> tensor<64x8xf32> {
  %z = ten.contract "ni,io->no" %x, %w : tensor<64x8xf32>
  %t = ten.tanh %z : tensor<64x8xf32>
  %e = ten.exp %z : tensor<64x8xf32>
  %a = ten.add %t, %e : tensor<64x8xf32>
  %b = ten.contract "ni,io->no" %a, %w : tensor<64x8xf32>
  %c = ten.contract "ni,io->no" %b, %w : tensor<64x8xf32>
  %d = ten.contract "ni,io->no" %c, %w : tensor<64x8xf32>
  %p = ten.mul %d, %t : tensor<64x8xf32>
  %q = ten.mul %p, %e : tensor<64x8xf32>
  return %q : tensor<64x8xf32>
}
