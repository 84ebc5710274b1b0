// RUN: backlit-opt %s -p recognize-softplus | filecheck %s --check-prefixes=CHECK,KEEP
// RUN: backlit-opt %s -p 'recognize-softplus{shared=true}' | filecheck %s --check-prefixes=CHECK,SHARE

// CHECK-LABEL: @alone
// CHECK-NEXT:  %[[Y:\w+]] = smooth.softplus %x
// CHECK-NEXT:  func.return %[[Y]]
func.func @alone(%x: tensor<3xf32>) -> tensor<3xf32> {
  %e = ten.exp %x : tensor<3xf32>
  %y = ten.log1p %e : tensor<3xf32>
  func.return %y : tensor<3xf32>
}

// CHECK-LABEL: @shared
// CHECK-NEXT:  %e = ten.exp %x
// KEEP-NEXT:   ten.log1p %e
// SHARE-NEXT:  smooth.softplus %x
func.func @shared(%x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %e = ten.exp %x : tensor<3xf32>
  %y = ten.log1p %e : tensor<3xf32>
  func.return %e, %y : tensor<3xf32>, tensor<3xf32>
}
