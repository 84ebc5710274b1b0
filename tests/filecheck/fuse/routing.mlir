// RUN: backlit-opt %s --split-input-file -p fuse | backlit-opt - --split-input-file | filecheck %s

// A sort computes its keys as it reads them, and gathers the values as it stores the positions.
// CHECK:      kern.nest (b0: 8, j: 100, r: 5) {
// CHECK:        ten.neg
// CHECK:        %[[AT:\w+]] = kern.argsort %{{\w+}} (j: 100, r: 5) : i64
// CHECK-NEXT:   kern.check %[[AT]] below 100 clamp
// CHECK-NOT:  kern.nest
// CHECK:      func.func @top
func.func @top(%x: tensor<8x100xi32>) -> tensor<8x5xi32> {
  %keys = ten.neg %x : tensor<8x100xi32>
  %at = ten.argsort %keys along 1 : tensor<8x5xi64>
  %y = ten.gather %x[%at] axes [1] batch [0] clamp : tensor<8x5xi32>
  return %y : tensor<8x5xi32>
}

// -----

// A grouped matmul reads its weights through a permute, and takes an epilogue.
// CHECK:      kern.cumulate add
// CHECK:      kern.nest (g: 3, m: 20, k: 4, n: 5) {
// CHECK:        kern.load %{{\w+}}[20 * g + 4 * n + k]
// CHECK:        %[[SUM:\w+]] = kern.ragged_dot {{.*}} (g: 3, m: 20, k: 4, n: 5) flops 800 : f32
// CHECK-NEXT:   ten.tanh %[[SUM]]
func.func @experts(%x: tensor<20x4xf32>, %w: tensor<3x5x4xf32>, %n: tensor<3xi32>) -> tensor<20x5xf32> {
  %v = ten.permute %w by [0, 2, 1] : tensor<3x4x5xf32>
  %y = ten.ragged_dot %x, %v by %n : tensor<20x5xf32>
  %z = ten.tanh %y : tensor<20x5xf32>
  return %z : tensor<20x5xf32>
}
