// RUN: backlit-opt %s -p fuse --split-input-file | filecheck %s

// A matmul that ends a step moves to the start of the next, so the loop carries its operand.
// CHECK-LABEL: func.func @main
// CHECK:       ten.scan 9
// CHECK-NEXT:  %[[D:\w+]] = kern.call @matmul_tanh
// CHECK-NEXT:  ten.yield %[[D]], %[[D]]
func.func @main(%first: tensor<6x8xf32>, %w: tensor<8x8xf32>) -> tensor<9x6x8xf32> {
  %last, %all = ten.scan 9 carry(%c = %first) with(%v = %w) {
    %d = ten.tanh %c : tensor<6x8xf32>
    %next = ten.contract "bk,kn->bn" %d, %v : tensor<6x8xf32>
    ten.yield %next, %d
  } : tensor<6x8xf32>, tensor<9x6x8xf32>
  func.return %all : tensor<9x6x8xf32>
}

// -----

// It stays if the last product is read.
// CHECK-LABEL: func.func @main
// CHECK:       ten.scan 9
// CHECK-NEXT:  kern.call @tanh
// CHECK-NEXT:  kern.call @matmul
func.func @main(%first: tensor<6x8xf32>, %w: tensor<8x8xf32>) -> (tensor<6x8xf32>, tensor<9x6x8xf32>) {
  %last, %all = ten.scan 9 carry(%c = %first) with(%v = %w) {
    %d = ten.tanh %c : tensor<6x8xf32>
    %next = ten.contract "bk,kn->bn" %d, %v : tensor<6x8xf32>
    ten.yield %next, %d
  } : tensor<6x8xf32>, tensor<9x6x8xf32>
  func.return %last, %all : tensor<6x8xf32>, tensor<9x6x8xf32>
}
