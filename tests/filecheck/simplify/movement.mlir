// RUN: backlit-opt %s -p simplify | filecheck %s

// CHECK-LABEL: @permutes
// CHECK-NEXT: ten.permute %x by [1, 2, 0]
// CHECK-NEXT: return
func.func @permutes(%x: tensor<2x3x5xf32>) -> tensor<3x5x2xf32> {
  %a = ten.permute %x by [1, 0, 2] : tensor<3x2x5xf32>
  %b = ten.permute %a by [0, 2, 1] : tensor<3x5x2xf32>
  return %b : tensor<3x5x2xf32>
}

// CHECK-LABEL: @permutes_join_a_contraction
// CHECK-NEXT: ten.contract "kbm,bkn->nbm" %x, %y
// CHECK-NEXT: return
func.func @permutes_join_a_contraction(%x: tensor<5x2x3xf32>, %y: tensor<2x5x7xf32>) -> tensor<7x2x3xf32> {
  %a = ten.permute %x by [1, 2, 0] : tensor<2x3x5xf32>
  %b = ten.contract "bmk,bkn->bmn" %a, %y : tensor<2x3x7xf32>
  %c = ten.permute %b by [2, 0, 1] : tensor<7x2x3xf32>
  return %c : tensor<7x2x3xf32>
}

// CHECK-LABEL: @slices_reach_into_a_concat
// CHECK-NEXT: ten.slice %y from [2] to [7] step [4]
// CHECK-NEXT: return
func.func @slices_reach_into_a_concat(%x: tensor<3xf32>, %y: tensor<9xf32>) -> tensor<2xf32> {
  %a = ten.concat %x, %y along 0 : tensor<12xf32>
  %b = ten.slice %a from [1] to [12] step [2] : tensor<6xf32>
  %c = ten.slice %b from [2] to [6] step [2] : tensor<2xf32>
  return %c : tensor<2xf32>
}

// CHECK-LABEL: @one_broadcast
// CHECK-NEXT: ten.broadcast %x as [2] : tensor<3xf32> -> tensor<2x5x3xf32>
// CHECK-NEXT: return
func.func @one_broadcast(%x: tensor<3xf32>) -> tensor<2x5x3xf32> {
  %a = ten.reshape %x : tensor<3x1xf32>
  %b = ten.broadcast %a as [0, 1] : tensor<3x10xf32>
  %c = ten.reshape %b : tensor<3x2x5xf32>
  %d = ten.permute %c by [1, 2, 0] : tensor<2x5x3xf32>
  return %d : tensor<2x5x3xf32>
}

// Only pieces in their own order make the whole again.
// CHECK-LABEL: @pieces
// CHECK:      %swapped = ten.concat %b, %a
// CHECK-NEXT: return %x, %swapped
func.func @pieces(%x: tensor<5xf32>) -> (tensor<5xf32>, tensor<5xf32>) {
  %a = ten.slice %x from [0] to [2] step [1] : tensor<2xf32>
  %b = ten.slice %x from [2] to [5] step [1] : tensor<3xf32>
  %whole = ten.concat %a, %b along 0 : tensor<5xf32>
  %swapped = ten.concat %b, %a along 0 : tensor<5xf32>
  return %whole, %swapped : tensor<5xf32>, tensor<5xf32>
}
