// The two largest elements of each row, and both forms of a grouped matmul.
func.func @main(%x: tensor<2x3xf32>) -> (tensor<2x2xi64>, tensor<2x3xf32>, tensor<2x3x3xf32>) {
  %best = ten.argsort %x along 1 descending : tensor<2x2xi64>
  %sizes = ten.constant [0, 1] : tensor<2xi32>
  %outer = ten.ragged_dot %x, %x by %sizes outer : tensor<2x3x3xf32>
  %y = ten.ragged_dot %x, %outer by %sizes : tensor<2x3xf32>
  func.return %best, %y, %outer : tensor<2x2xi64>, tensor<2x3xf32>, tensor<2x3x3xf32>
}
