// RUN: backlit-opt %s -p decompose-attention | filecheck %s --check-prefixes=CHECK,SOME
// RUN: backlit-opt %s -p 'decompose-attention{all=true}' | filecheck %s --check-prefixes=CHECK,ALL

// A single query has no matrix of scores to save.
// CHECK-LABEL: @one_query
// CHECK:       ten.contract "id,jd->ij" %q, %k
// CHECK:       %[[EXPS:\w+]] = ten.exp
// CHECK:       ten.contract "ij,je->ie" %[[EXPS]], %v
func.func @one_query(%q: tensor<1x4xf32>, %k: tensor<5x4xf32>, %v: tensor<5x7xf32>) -> tensor<1x7xf32> {
  %y:3 = ten.attention %q, %k, %v scale 0.5 : tensor<1x7xf32>, tensor<1xf32>, tensor<1xf32>
  func.return %y#0 : tensor<1x7xf32>
}

// CHECK-LABEL: @matrices
// SOME-NEXT:   ten.attention
// ALL:         ten.contract "Aid,Ajd->Aij" %q, %k
// ALL:         %[[SEEN:\w+]] = ten.ge
// ALL:         ten.select %[[SEEN]]
func.func @matrices(%q: tensor<2x3x4xf32>, %k: tensor<2x5x4xf32>) -> tensor<2x3x4xf32> {
  %y:3 = ten.attention %q, %k, %k scale 0.5 causal : tensor<2x3x4xf32>, tensor<2x3xf32>, tensor<2x3xf32>
  func.return %y#0 : tensor<2x3x4xf32>
}
