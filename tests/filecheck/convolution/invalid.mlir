// RUN: backlit-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2x4x9xf32>, %w: tensor<6x4x3xf32>) {
  // expected-error @+1 {{do not fit 2 groups}}
  %y = ten.conv output of %x, %w stride [1] dilation [1] low [0] groups 2 : tensor<2x6x7xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4x9xf32>, %w: tensor<6x4x3xf32>) {
  // expected-error @+1 {{a window of 2 axes needs rank 4}}
  %y = ten.conv output of %x, %w stride [1, 1] dilation [1, 1] low [0, 0] groups 1 : tensor<2x6x7xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4x9xf32>, %w: tensor<6x4x3xf32>) {
  // expected-error @+1 {{strides, dilations and groups must be 1 or more}}
  %y = ten.conv output of %x, %w stride [0] dilation [1] low [0] groups 1 : tensor<2x6x7xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{a matrix does not fit axis 1}}
  %y = ten.transform %x along [1] by [[[1.0, -1.0]]] : tensor<2x1xf32>
  return
}
