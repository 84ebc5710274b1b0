// RUN: backlit-opt %s -p autodiff --split-input-file --verify-diagnostics

func.func @main(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{the loss depends on 'math.exp', which has no gradient rule}}
  %y = math.exp %x : tensor<f32>
  %dx = grad.of %y wrt %x : tensor<f32>
  return %dx : tensor<f32>
}

// -----

// expected-error @+1 {{@main calls itself}}
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %y = func.call @main(%x) : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}

// -----

func.func private @outside(tensor<f32>) -> tensor<f32>

func.func @main(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{@outside is not defined}}
  %y = func.call @outside(%x) : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}

// -----

func.func @f(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }

// expected-error @+1 {{the rule takes (tensor<f32>), but must take (tensor<f32>, tensor<f32>, tensor<f32>)}}
grad.rule @f by @f wrt [0]

// -----

func.func @f(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }
func.func private @df(%x: tensor<f32>, %y: tensor<f32>, %dy: tensor<f32>) { return }

// expected-error @+1 {{the rule gives (), but must give (tensor<f32>)}}
grad.rule @f by @df wrt [0]

// -----

func.func @main() -> tensor<f32> {
  // expected-error @+1 {{no call gives the attribute 'limit'}}
  %limit = grad.attribute "limit" : tensor<f32>
  return %limit : tensor<f32>
}
