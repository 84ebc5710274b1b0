// RUN: backlit-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<1x4x1xf32>) {
  // expected-error @+1 {{'pad' needs pairs of numbers}}
  %y = stablehlo.convolution(%x, %x) dim_numbers = [b, 0, f]x[o, 0, i]->[b, 0, f], window = {pad = [[1, 0, 2]]} : (tensor<1x4x1xf32>, tensor<1x4x1xf32>) -> tensor<1x2x1xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>, %c: tensor<f32>) {
  // expected-error @+1 {{'applies' needs a StableHLO op, not 'plus'}}
  %y = stablehlo.reduce(%x init: %c) applies plus across dimensions = [0] : (tensor<4xf32>, tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{the literal does not have the shape of tensor<2x2xi8>}}
  %c = stablehlo.constant dense<[1, 2, 3, 4]> : tensor<2x2xi8>
  return
}
