// RUN: backlit-opt %s -p import-stablehlo | filecheck %s
// RUN: backlit-opt %s --print-op-generic | backlit-opt - -p import-stablehlo | filecheck %s

// Hexadecimal floats are bits, zeros keep their sign, i1 is packed, and a splat stays one number.
// CHECK-LABEL: @literals
// CHECK-NEXT: ten.constant -inf : tensor<f32>
// CHECK-NEXT: ten.constant [0.0, -0.0, nan] : tensor<3xbf16>
// CHECK-NEXT: ten.constant [true, false, true, false, false, false, false, false, true]
// CHECK-NEXT: ten.constant 2 : tensor<100000x100000xi8>
func.func @literals() -> (tensor<f32>, tensor<3xbf16>, tensor<9xi1>, tensor<100000x100000xi8>) {
  %0 = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %1 = stablehlo.constant dense<[0.0, -0.0, 0x7FC0]> : tensor<3xbf16>
  %2 = stablehlo.constant dense<"0x0501"> : tensor<9xi1>
  %3 = stablehlo.constant dense<2> : tensor<100000x100000xi8>
  return %0, %1, %2, %3 : tensor<f32>, tensor<3xbf16>, tensor<9xi1>, tensor<100000x100000xi8>
}

// A call is inlined, a neutral initial value is dropped, and JAX's donation becomes ours.
// CHECK-LABEL: @layer
// CHECK-SAME: %w: tensor<5x3xf32> {ten.replaced_by = 0 : i32})
// CHECK-NEXT: %[[Y:\w+]] = ten.contract "ab,cb->ac" %x, %w
// CHECK-NEXT: %[[S:\w+]] = ten.reduce max %[[Y]] over [0]
// CHECK-NEXT: ten.broadcast %[[S]] as [0] : tensor<5xf32> -> tensor<5x3xf32>
// CHECK-NOT: @largest
func.func @layer(%x: tensor<2x3xf32>, %w: tensor<5x3xf32> {tf.aliasing_output = 0 : i32}) -> tensor<5x3xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [1] : (tensor<2x3xf32>, tensor<5x3xf32>) -> tensor<2x5xf32>
  %s = call @largest(%y) : (tensor<2x5xf32>) -> tensor<5xf32>
  %r = stablehlo.broadcast_in_dim %s, dims = [0] : (tensor<5xf32>) -> tensor<5x3xf32>
  return %r : tensor<5x3xf32>
}
func.func private @largest(%y: tensor<2x5xf32>) -> tensor<5xf32> {
  %c = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %s = stablehlo.reduce(%y init: %c) applies stablehlo.maximum across dimensions = [0] : (tensor<2x5xf32>, tensor<f32>) -> tensor<5xf32>
  return %s : tensor<5xf32>
}

// A window as long as its axis, padded on one side, is a running sum.
// CHECK-LABEL: @cumsum
// CHECK-NEXT: ten.cumulate add %x along 1 reverse
func.func @cumsum(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %c = stablehlo.constant dense<0.0> : tensor<f32>
  %r = "stablehlo.reduce_window"(%x, %c) <{padding = dense<[[0, 0], [0, 4]]> : tensor<2x2xi64>, window_dimensions = array<i64: 1, 5>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %s = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %s : tensor<f32>
  }) : (tensor<2x5xf32>, tensor<f32>) -> tensor<2x5xf32>
  return %r : tensor<2x5xf32>
}

// CHECK-LABEL: @convolution
// CHECK:       %[[W:\w+]] = ten.permute %w by [2, 1, 0]
// CHECK:       ten.conv output of %{{\w+}}, %[[W]] stride [2] dilation [1] low [1] groups 1 channels_last
func.func @convolution(%x: tensor<2x7x3xf32>, %w: tensor<2x3x5xf32>) -> tensor<2x4x5xf32> {
  %r = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [2], pad = [[1, 0]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<2x7x3xf32>, tensor<2x3x5xf32>) -> tensor<2x4x5xf32>
  return %r : tensor<2x4x5xf32>
}

// A loop that walks rows from the last is a reverse scan, with no counter, gather or scatter.
// CHECK-LABEL: @counted_loop
// CHECK-NEXT: ten.scan 6 reverse over(%{{\w+}} = %xs) {
// CHECK-NOT: ten.{{gather|scatter|sub}}
// CHECK: ten.tanh
// CHECK-NOT: ten.{{gather|scatter|add}}
// CHECK: } : tensor<6x3xf32>
func.func @counted_loop(%xs: tensor<6x3xf32>) -> tensor<6x3xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %r:3 = stablehlo.while(%i = %zero, %in = %xs, %out = %xs) : tensor<i32>, tensor<6x3xf32>, tensor<6x3xf32>
  cond {
    %n = stablehlo.constant dense<6> : tensor<i32>
    %more = stablehlo.compare LT, %i, %n, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %last = stablehlo.constant dense<5> : tensor<i32>
    %t = stablehlo.subtract %last, %i : tensor<i32>
    %x = stablehlo.dynamic_slice %in, %t, %zero, sizes = [1, 3] : (tensor<6x3xf32>, tensor<i32>, tensor<i32>) -> tensor<1x3xf32>
    %y = stablehlo.tanh %x : tensor<1x3xf32>
    %ys = stablehlo.dynamic_update_slice %out, %y, %t, %zero : (tensor<6x3xf32>, tensor<1x3xf32>, tensor<i32>, tensor<i32>) -> tensor<6x3xf32>
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %next, %in, %ys : tensor<i32>, tensor<6x3xf32>, tensor<6x3xf32>
  }
  return %r#2 : tensor<6x3xf32>
}
