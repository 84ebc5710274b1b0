// RUN: backlit-opt %s -p 'fuse{explain=true}' --split-input-file | filecheck %s

// Cheap work before a matmul and any elementwise work after it join it. Equal layers share a kernel.
// CHECK-LABEL: kern.kernel @matmul
// CHECK:       %[[A:\w+]] = ten.abs
// CHECK:       %[[P:\w+]] = kern.dot %[[A]], %{{\w+}} over (k: 5)
// CHECK-NEXT:  %[[Y:\w+]] = ten.tanh %[[P]]
// CHECK-NEXT:  kern.store %[[Y]]
// CHECK-NOT:   kern.kernel
// CHECK:       kern.call @[[LAYER:\w+]](%x, %w)
// CHECK-NEXT:  kern.call @[[LAYER]](%z, %w)
func.func @main(%x: tensor<3x5xf32>, %z: tensor<3x5xf32>, %w: tensor<5x7xf32>) -> (tensor<3x7xf32>, tensor<3x7xf32>) {
  %a = ten.abs %x : tensor<3x5xf32>
  %p = ten.contract "mk,kn->mn" %a, %w : tensor<3x7xf32>
  %y = ten.tanh %p : tensor<3x7xf32>
  %b = ten.abs %z : tensor<3x5xf32>
  %q = ten.contract "mk,kn->mn" %b, %w : tensor<3x7xf32>
  %v = ten.tanh %q : tensor<3x7xf32>
  func.return %y, %v : tensor<3x7xf32>, tensor<3x7xf32>
}

// -----

// Costly work before a matmul would be repeated, and a reduction after it does not fit its tiles.
// CHECK-LABEL: func.func @apart
// CHECK-NEXT:  kern.call @exp
// CHECK-NEXT:  kern.call @matmul{{.*}}ten.exp at {{.*}}computed again for each tile of the matmul
// CHECK-NEXT:  kern.call @max{{.*}}ten.contract at {{.*}}a reduction does not join a matmul
func.func @apart(%x: tensor<3x5xf32>, %w: tensor<5x7xf32>) -> tensor<3xf32> {
  %e = ten.exp %x : tensor<3x5xf32>
  %p = ten.contract "mk,kn->mn" %e, %w : tensor<3x7xf32>
  %m = ten.reduce max %p over [1] : tensor<3xf32>
  func.return %m : tensor<3xf32>
}

// -----

// A result that is cut into gates becomes one dot for each, and is never stored.
// CHECK-LABEL: kern.kernel @matmul_mul
// CHECK-NEXT:  kern.nest (i: 3, j: 4, k: 5)
// CHECK:       kern.load %in_1[8 * k + j] :
// CHECK:       kern.load %in_1[8 * k + j + 4] :
// CHECK-NEXT:  kern.dot
// CHECK-NEXT:  ten.mul
// CHECK-NEXT:  kern.store %{{\w+}} into %out[4 * i + j]
func.func @gates(%x: tensor<3x5xf32>, %w: tensor<5x8xf32>) -> tensor<3x4xf32> {
  %p = ten.contract "mk,kn->mn" %x, %w : tensor<3x8xf32>
  %a = ten.slice %p from [0, 0] to [3, 4] step [1, 1] : tensor<3x4xf32>
  %b = ten.slice %p from [0, 4] to [3, 8] step [1, 1] : tensor<3x4xf32>
  %y = ten.mul %a, %b : tensor<3x4xf32>
  func.return %y : tensor<3x4xf32>
}
