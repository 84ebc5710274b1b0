// Every product is 0. The second query's weights are 1/4 and 3/4 by the table, and then doubled.
func.func @main(%v: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>) {
  %zero = ten.constant 0.0 : tensor<2x2xf32>
  %table = ten.constant [0.0, -1.0986123] : tensor<2xf32>
  %out, %peak, %total = ten.attention %zero, %zero, %v scale 0.125 causal zeroing
      score(%s) at(%i, %j) with(%t = %table) {
    %gap = ten.sub %i, %j : tensor<i64>
    %bias = ten.gather %t[%gap] axes [0] clamp : tensor<f32>
    %score = ten.add %s, %bias : tensor<f32>
    %twice = ten.constant 2.0 : tensor<f32>
    ten.yield %score, %twice
  } : tensor<2x3xf32>, tensor<2xf32>, tensor<2xf32>
  %dq, %dk, %dv = ten.attention_grad %zero, %zero, %v, %v, %peak, %total, %peak scale 0.125 causal
      score(%s, %ds) at(%i, %j) with(%t = %table) {
    %gap = ten.sub %i, %j : tensor<i64>
    %bias = ten.gather %t[%gap] axes [0] clamp : tensor<f32>
    %score = ten.add %s, %bias : tensor<f32>
    ten.yield %score, %ds
  } : tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x3xf32>
  func.return %out, %dv : tensor<2x3xf32>, tensor<2x3xf32>
}
