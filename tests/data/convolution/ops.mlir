func.func @main(%x: tensor<1x1x3xf32>) -> (tensor<1x1x2xf32>, tensor<1x5x1xf32>, tensor<1x1x2xf32>) {
  %y = ten.conv output of %x, %x stride [2] dilation [1] low [1] groups 1 direct : tensor<1x1x2xf32>
  %last = ten.reshape %x : tensor<1x3x1xf32>
  %up = ten.conv input of %y, %last stride [2] dilation [1] low [0] groups 1 channels_last : tensor<1x5x1xf32>
  %t = ten.transform %x along [2] by [[[1.0, 0.0, -1.0], [0.5, 0.5, 0.0]]] : tensor<1x1x2xf32>
  func.return %y, %up, %t : tensor<1x1x2xf32>, tensor<1x5x1xf32>, tensor<1x1x2xf32>
}
