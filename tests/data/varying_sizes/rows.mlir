// Each kind of size, in types and in properties.
#t = #ten.dim<1 to 8>
func.func @main(%x: tensor<{t}x3xf32>) -> (
    tensor<{3 * t - 3}xf32>, tensor<{(t + 1) floordiv 2}x3xf32>, tensor<{min(t, 3)}x3xf32>,
    tensor<{t}x3xf32>, tensor<i64>) {
  %rest = ten.slice %x from [1, 0] to [{t}, 3] step [1, 1] : tensor<{t - 1}x3xf32>
  %flat = ten.reshape %rest : tensor<{3 * t - 3}xf32>
  %even = ten.slice %x from [0, 0] to [{t}, 3] step [2, 1] : tensor<{(t + 1) floordiv 2}x3xf32>
  %first = ten.slice %x from [0, 0] to [{min(t, 3)}, 3] step [1, 1] : tensor<{min(t, 3)}x3xf32>
  %zero = ten.constant 0.0 : tensor<3xf32>
  %last, %sums = ten.scan {t} carry(%sum = %zero) over(%row = %x) {
    %next = ten.add %sum, %row : tensor<3xf32>
    ten.yield %next, %next
  } : tensor<3xf32>, tensor<{t}x3xf32>
  %length = ten.size {t mod 4} : tensor<i64>
  func.return %flat, %even, %first, %sums, %length :
      tensor<{3 * t - 3}xf32>, tensor<{(t + 1) floordiv 2}x3xf32>, tensor<{min(t, 3)}x3xf32>,
      tensor<{t}x3xf32>, tensor<i64>
}
