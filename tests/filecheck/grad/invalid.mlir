// RUN: backlit-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<3xf32>) {
  // expected-error @+1 {{the loss is (tensor<3xf32>), not one scalar}}
  %dx = grad.of %x wrt %x : tensor<3xf32>
  return
}

// -----

func.func @f(%l: tensor<f32>, %n: tensor<3xi32>) {
  // expected-error @+1 {{only floats have gradients, and tensor<3xi32> holds none}}
  %dn = grad.of %l wrt %n : tensor<3xi32>
  return
}

// -----

func.func @f(%x: tensor<3xf32>, %l: tensor<f32>) {
  // expected-error @+1 {{the gradients given for (tensor<3xf32>) are (tensor<f32>)}}
  %dx = grad.of %x given %l wrt %x : tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<3xf32>, %l: tensor<f32>) {
  // expected-error @+1 {{each value after 'wrt' needs one result type}}
  %dx = grad.of %l wrt %x, %l : tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<3xf32>) {
  // expected-error @+1 {{its operands give tensor<3xf32>}}
  %y = grad.stop %x : tensor<3xf64>
  return
}

// -----

func.func @f(%x: tensor<3xf32>) {
  // expected-error @+1 {{uses a value from outside the body}}
  %y = grad.checkpoint () { ten.yield %x } : tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<3xf32>) {
  // expected-error @+1 {{the rule gives (), but must give (tensor<3xf32>)}}
  %y = grad.custom (%a = %x) { ten.yield %a } wrt [0] {
  ^rule(%0: tensor<3xf32>, %1: tensor<3xf32>, %dy: tensor<3xf32>):
    ten.yield
  } : tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<3xf32>) {
  // expected-error @+1 {{the body takes (tensor<3xf32>), not}}
  %y = grad.custom (%a = %x) { ten.yield %a } wrt [0] {
  ^rule(%dy: tensor<3xf32>):
    ten.yield %dy
  } : tensor<3xf32>
  return
}
