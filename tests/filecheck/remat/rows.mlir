// RUN: backlit-opt %s -p 'autodiff,simplify,remat{budget="3MiB"}' | filecheck %s

// The logits take 16 MiB. A chunk of them is made, used and differentiated in one trip of a loop,
// which adds up the weight's gradient.
// CHECK:      ten.scan {{[0-9]+}} carry
// CHECK:        ten.contract {{.*}} -> tensor<[[ROWS:[0-9]+]]x4096xf32>
// CHECK:        ten.exp %{{\w+}} : tensor<[[ROWS]]x4096xf32>
// CHECK:        ten.contract {{.*}} -> tensor<16x4096xf32>
// CHECK:      } {ten.chunks}
// CHECK-NOT:  ten.contract
func.func @main(%h: tensor<1024x16xf32>, %w: tensor<16x4096xf32>) -> tensor<16x4096xf32> {
  %z = ten.contract "ni,io->no" %h, %w : tensor<1024x4096xf32>
  %e = ten.exp %z : tensor<1024x4096xf32>
  %sums = ten.reduce add %e over [1] : tensor<1024xf32>
  %logs = ten.log %sums : tensor<1024xf32>
  %loss = ten.reduce add %logs over [0] : tensor<f32>
  %dw = grad.of %loss wrt %w : tensor<16x4096xf32>
  return %dw : tensor<16x4096xf32>
}
