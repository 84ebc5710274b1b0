// RUN: backlit-opt %s --verify-diagnostics

func.func @integers(%x: tensor<3xi32>) {
  // expected-error @+1 {{needs floats, but has tensor<3xi32>}}
  %y = smooth.softplus %x : tensor<3xi32>
  func.return
}
