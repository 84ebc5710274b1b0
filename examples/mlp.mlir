// One step of gradient descent for a perceptron with one hidden layer, which learns sin(x0 + ... + x3).
//
//   backlit-run examples/mlp.mlir --steps 500
//   backlit-opt examples/mlp.mlir -p autodiff,simplify
//
// `ten.replaced_by` donates a weight, and names the result that takes its place in the next step.

func.func @main(
    %w1: tensor<4x32xf32> {ten.replaced_by = 1},
    %b1: tensor<32xf32> {ten.replaced_by = 2},
    %w2: tensor<32xf32> {ten.replaced_by = 3},
    %x: tensor<64x4xf32>
) -> (tensor<f32>, tensor<4x32xf32>, tensor<32xf32>, tensor<32xf32>) {
  %linear = ten.contract "ni,ih->nh" %x, %w1 : tensor<64x32xf32>
  %bias = ten.broadcast %b1 as [1] : tensor<64x32xf32>
  %biased = ten.add %linear, %bias : tensor<64x32xf32>
  %hidden = ten.tanh %biased : tensor<64x32xf32>
  %guess = ten.contract "nh,h->n" %hidden, %w2 : tensor<64xf32>

  %sum = ten.reduce add %x over [1] : tensor<64xf32>
  %truth = ten.sin %sum : tensor<64xf32>
  %loss = func.call @mean_square_error(%guess, %truth) : (tensor<64xf32>, tensor<64xf32>) -> tensor<f32>

  // Seeding the gradient with the learning rate gives the steps themselves.
  %rate = ten.constant 0.05 : tensor<f32>
  %dw1, %db1, %dw2 = grad.of %loss given %rate wrt %w1, %b1, %w2
      : tensor<4x32xf32>, tensor<32xf32>, tensor<32xf32>
  %new_w1 = ten.sub %w1, %dw1 : tensor<4x32xf32>
  %new_b1 = ten.sub %b1, %db1 : tensor<32xf32>
  %new_w2 = ten.sub %w2, %dw2 : tensor<32xf32>
  func.return %loss, %new_w1, %new_b1, %new_w2
      : tensor<f32>, tensor<4x32xf32>, tensor<32xf32>, tensor<32xf32>
}

func.func private @mean_square_error(%guess: tensor<64xf32>, %truth: tensor<64xf32>) -> tensor<f32> {
  %error = ten.sub %guess, %truth : tensor<64xf32>
  %square = ten.mul %error, %error : tensor<64xf32>
  %total = ten.reduce add %square over [0] : tensor<f32>
  %count = ten.constant 64.0 : tensor<f32>
  %mean = ten.div %total, %count : tensor<f32>
  func.return %mean : tensor<f32>
}
