// RUN: backlit-opt %s -p inline-score-reads | filecheck %s

// A mask that is made outside a loop is computed in the region. Only its small source enters.
// CHECK-LABEL: @documents
// CHECK-NEXT:  ten.scan 2 carry(%q = %x) with(%[[INNER:\w+]] = %doc)
// CHECK-NEXT:  ten.attention {{.*}} at(%i, %j) with(%[[DOC:\w+]] = %[[INNER]])
// CHECK-NEXT:  %[[ROW:\w+]] = ten.gather %[[DOC]][%i]
// CHECK-NEXT:  %[[KEY:\w+]] = ten.gather %[[DOC]][%j]
// CHECK-NEXT:  ten.eq %[[ROW]], %[[KEY]] : tensor<i1>
func.func @documents(%x: tensor<5x4xf32>, %doc: tensor<5xi32>) -> tensor<5x4xf32> {
  %rows = ten.broadcast %doc as [0] : tensor<5x5xi32>
  %keys = ten.broadcast %doc as [1] : tensor<5x5xi32>
  %same = ten.eq %rows, %keys : tensor<5x5xi1>
  %last = ten.scan 2 carry(%q = %x) with(%m = %same) {
    %y:3 = ten.attention %q, %q, %q scale 1.0 mask %m : tensor<5x4xf32>, tensor<5xf32>, tensor<5xf32>
    ten.yield %y#0
  } : tensor<5x4xf32>
  func.return %last : tensor<5x4xf32>
}
