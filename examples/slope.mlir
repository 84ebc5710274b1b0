// The derivative of tanh, which the README follows through every level.
func.func @main(%x: tensor<1024xf32>) -> tensor<1024xf32> {
  %y = ten.tanh %x : tensor<1024xf32>
  %loss = ten.reduce add %y over [0] : tensor<f32>
  %dx = grad.of %loss wrt %x : tensor<1024xf32>
  func.return %dx : tensor<1024xf32>
}
