// RUN: backlit-opt %s | backlit-opt - | filecheck %s

// Dims are printed above the function, and each size in its one spelling.
// CHECK:      #b = #ten.dim<0 to 8>
// CHECK-NEXT: #t = #ten.dim<1 to 100>
// CHECK-NOT:  #fixed
// CHECK:      (%x: tensor<{b}x{t}x4xf32>)
// CHECK-NEXT: to [{b}, {t}, 4] {{.*}}tensor<{b}x{t - 1}x4xf32>
// CHECK-NEXT: tensor<{4 * b * t - 4 * b}xf32>
// CHECK-NEXT: step [1, 2, 1] {{.*}}tensor<{b}x{(t + 1) floordiv 2}x4xf32>
// CHECK-NEXT: ten.size {min(5, t)}
// CHECK-NEXT: ten.size {t - 3 * (t floordiv 3)}
// CHECK-NEXT: ten.size 0
#t = #ten.dim<1 to 100>
#b = #ten.dim<0 to 8>
#fixed = #ten.dim<4 to 4>
func.func @main(%x: tensor<{b}x{t}x{fixed}xf32>) {
  %rest = ten.slice %x from [0, 1, 0] to [{b}, {t}, 4] step [1, 1, 1] : tensor<{b}x{-1 + t}x4xf32>
  %flat = ten.reshape %rest : tensor<{(t - 1) * b * 4}xf32>
  %even = ten.slice %x from [0, 0, 0] to [{b}, {t}, 4] step [1, 2, 1]
      : tensor<{b}x{(t - 1) floordiv 2 + 1}x4xf32>
  %least = ten.size {min(5, min(t, 200))} : tensor<i64>
  %left = ten.size {t mod 3} : tensor<i64>
  %none = ten.size {(2 * t) mod 2} : tensor<i64>
  func.return
}
