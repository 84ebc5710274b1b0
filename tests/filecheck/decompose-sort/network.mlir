// RUN: backlit-opt %s -p 'set-target{kind=cuda},decompose-sort' | filecheck %s --check-prefixes=CHECK,GPU
// RUN: backlit-opt %s -p 'set-target{kind=cpu},decompose-sort' | filecheck %s --check-prefixes=CHECK,CPU

// On a GPU, 2^16 keys take 16 * 17 / 2 rounds. Short rows stay an op on both targets.
// CHECK-LABEL: @sorts
// GPU:         ten.scan 136
// CPU:         ten.argsort %long
// CHECK:       ten.argsort %short
func.func @sorts(%long: tensor<65536xf32>, %short: tensor<65536x8xf32>) -> (tensor<65536xi64>, tensor<65536x8xi64>) {
  %a = ten.argsort %long along 0 descending : tensor<65536xi64>
  %b = ten.argsort %short along 1 : tensor<65536x8xi64>
  return %a, %b : tensor<65536xi64>, tensor<65536x8xi64>
}

// A top-k takes the best of each chunk, and then the best of those.
// CHECK-LABEL: @top
// GPU:         ten.argsort {{.*}} : tensor<8x50x1024xf32> -> tensor<8x50x9xi64>
// GPU:         ten.argsort {{.*}} : tensor<8x450xf32> -> tensor<8x9xi64>
// CPU:         ten.argsort %x
func.func @top(%x: tensor<8x50257xf32>) -> tensor<8x9xi64> {
  %a = ten.argsort %x along 1 descending : tensor<8x9xi64>
  return %a : tensor<8x9xi64>
}
