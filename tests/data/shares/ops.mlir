// Shares among one rank, which are the whole tensors.
func.func @main(%x: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>) {
  %own = ten.reduce_scatter own %x among 1 : tensor<2x3xf32> -> tensor<2x3xf32>
  %whole = ten.all_gather %own among 1 wire bf16 : tensor<2x3xf32> -> tensor<2x3xf32>
  %mean = ten.reduce_scatter mean %whole among 1 wire f16 : tensor<2x3xf32> -> tensor<2x3xf32>
  return %whole, %mean : tensor<2x3xf32>, tensor<2x3xf32>
}
