// RUN: backlit-opt %s -p plan-memory --split-input-file --verify-diagnostics

builtin.module attributes {host.budget = 1000} {
  kern.kernel @k(%a: memref<512xf32>) -> (%b: memref<512xf32>) {}
  // expected-error @+1 {{needs 2 KiB of working memory, and the budget is 1000 B}}
  func.func @f(%x: tensor<512xf32>) -> tensor<512xf32> {
    %a = kern.call @k(%x) : tensor<512xf32>
    %b = kern.call @k(%a) : tensor<512xf32>
    return %b : tensor<512xf32>
  }
}

// -----

func.func @unfused(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{'ten.neg' is no kernel}}
  %y = ten.neg %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// expected-error @+1 {{it is tensor<4xf32>, but result 0, which replaces it, is tensor<2xf32>}}
func.func @f(%x: tensor<4xf32> {ten.replaced_by = 0}, %y: tensor<2xf32>) -> tensor<2xf32> {
  return %y : tensor<2xf32>
}
