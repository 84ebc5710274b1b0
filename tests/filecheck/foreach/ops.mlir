// RUN: %roundtrip
// RUN: backlit-opt %s -p 'expand-foreach{all=true}' | filecheck %s --check-prefix=EXPAND

// CHECK:       ten.foreach over(%x = [%a, %b]) each(%shift = [%s, %t]) with(%rate = %rates) {
// CHECK-NEXT:  %sum = ten.fold add %x : tensor<f32>
// CHECK:       } : tensor<3x4xf32>, tensor<7xf32>, tensor<2xf32>

// Each row gets its own ops, and its own element of a vector.
// EXPAND-NOT:  ten.foreach
// EXPAND:      ten.reduce add %a over [0, 1]
// EXPAND:      ten.broadcast %s as []
// EXPAND:      ten.slice %rates from [1] to [2]
// EXPAND:      ten.reduce add %b over [0]
// EXPAND:      ten.broadcast %t as []
// EXPAND:      ten.concat
func.func @main(%a: tensor<3x4xf32>, %b: tensor<7xf32>, %s: tensor<f32>, %t: tensor<f32>, %rates: tensor<2xf32>) -> (tensor<3x4xf32>, tensor<7xf32>, tensor<2xf32>) {
  %ya, %yb, %sums = ten.foreach over(%x = [%a, %b]) each(%shift = [%s, %t]) with(%rate = %rates) {
    %sum = ten.fold add %x : tensor<f32>
    %moved = ten.sub %x, %shift : tensor<f32>
    %y = ten.mul %moved, %rate : tensor<f32>
    ten.yield %y, %sum
  } : tensor<3x4xf32>, tensor<7xf32>, tensor<2xf32>
  func.return %ya, %yb, %sums : tensor<3x4xf32>, tensor<7xf32>, tensor<2xf32>
}
