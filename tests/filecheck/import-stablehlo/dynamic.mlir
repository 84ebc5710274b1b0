// RUN: backlit-opt %s -p 'import-stablehlo{dynamic_axes="b <= 8; 2 <= t <= 64; 0: b, t"}' | filecheck %s
// RUN: not backlit-opt %s -p import-stablehlo 2>&1 | filecheck %s --check-prefix=UNBOUNDED

// Arithmetic on shapes becomes sizes, and an assertion that the bounds prove is dropped.
// CHECK:      #t = #ten.dim<2 to 64>
// CHECK:      @main(%x: tensor<{b}x{t}xf32>) -> tensor<{b * t - b}xf32>
// CHECK-NEXT: ten.slice %x from [0, 1] to [{b}, {t}]
// CHECK-NEXT: ten.reshape
// CHECK-NEXT: func.return

// UNBOUNDED: error: axis 0 of argument 0, tensor<?x?xf32>, needs a bound
// UNBOUNDED: hint: {{.*}}--dynamic-axes
func.func @main(%x: tensor<?x?xf32>) -> tensor<?xf32> {
  %one = stablehlo.constant dense<1> : tensor<i32>
  %b = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x?xf32>) -> tensor<i32>
  %t = stablehlo.get_dimension_size %x, dim = 1 : (tensor<?x?xf32>) -> tensor<i32>
  %is_long = stablehlo.compare GT, %t, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
  stablehlo.custom_call @shape_assertion(%is_long, %t) {error_message = "t is {0}"} : (tensor<i1>, tensor<i32>) -> ()
  %b1 = stablehlo.reshape %b : (tensor<i32>) -> tensor<1xi32>
  %t1 = stablehlo.reshape %t : (tensor<i32>) -> tensor<1xi32>
  %start = stablehlo.constant dense<[0, 1]> : tensor<2xi32>
  %stop = stablehlo.concatenate %b1, %t1, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
  %step = stablehlo.constant dense<1> : tensor<2xi32>
  %rest = stablehlo.real_dynamic_slice %x, %start, %stop, %step : (tensor<?x?xf32>, tensor<2xi32>, tensor<2xi32>, tensor<2xi32>) -> tensor<?x?xf32>
  %all = stablehlo.multiply %b1, %t1 : tensor<1xi32>
  %count = stablehlo.subtract %all, %b1 : tensor<1xi32>
  %flat = stablehlo.dynamic_reshape %rest, %count : (tensor<?x?xf32>, tensor<1xi32>) -> tensor<?xf32>
  return %flat : tensor<?xf32>
}
