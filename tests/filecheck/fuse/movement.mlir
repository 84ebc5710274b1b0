// RUN: backlit-opt %s -p fuse --split-input-file | filecheck %s

// A permute, a slice and a broadcast become the indices of loads.
// CHECK-LABEL: kern.kernel @add
// CHECK-NEXT:  kern.nest (i: 2, j: 3)
// CHECK-NEXT:  %[[X:\w+]] = kern.load %in[5 * j + 2 * i + 1]
// CHECK-NEXT:  %[[B:\w+]] = kern.load %in_1[j]
// CHECK-NEXT:  %[[Y:\w+]] = ten.add %[[X]], %[[B]] : f32
// CHECK-NEXT:  kern.store %[[Y]] into %out[3 * i + j]
func.func @main(%x: tensor<3x5xf32>, %b: tensor<3xf32>) -> tensor<2x3xf32> {
  %t = ten.permute %x by [1, 0] : tensor<5x3xf32>
  %s = ten.slice %t from [1, 0] to [5, 3] step [2, 1] : tensor<2x3xf32>
  %w = ten.broadcast %b as [1] : tensor<2x3xf32>
  %y = ten.add %s, %w : tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// -----

// A reshape of a transpose splits an axis and needs no division. Padding is a guard.
// CHECK-LABEL: kern.kernel @neg
// CHECK-NEXT:  kern.nest (i: 4, j: 3)
// CHECK-NEXT:  kern.load %in[4 * j + i] : f32
// CHECK:       kern.nest (i: 15)
// CHECK-NEXT:  kern.load %in{{.*}}[i - 1] if 0 <= i - 1 < 12
// CHECK-NEXT:  kern.store
func.func @main(%x: tensor<3x4xf32>, %v: tensor<12xf32>) -> (tensor<12xf32>, tensor<15xf32>) {
  %t = ten.permute %x by [1, 0] : tensor<4x3xf32>
  %f = ten.reshape %t : tensor<12xf32>
  %y = ten.neg %f : tensor<12xf32>
  %zero = ten.constant 0.0 : tensor<f32>
  %p = ten.pad %v with %zero low [1] high [2] interior [0] : tensor<15xf32>
  func.return %y, %p : tensor<12xf32>, tensor<15xf32>
}

// -----

// A matmul writes its piece of a concatenation in place, and the rest follows into that buffer.
// CHECK-LABEL: kern.kernel @matmul
// CHECK:       kern.store %{{\w+}} into %out[9 * i + j]
// CHECK:       kern.kernel @copy{{.*}} updates [0]
// CHECK:       kern.store %{{\w+}} into %out[9 * i + j + 4]
// CHECK:       %[[FIRST:\w+]] = kern.call @matmul
// CHECK-NEXT:  kern.call @copy_1(%a, %[[FIRST]])
func.func @main(%a: tensor<3x5xf32>, %b: tensor<5x4xf32>) -> tensor<3x9xf32> {
  %p = ten.contract "mk,kn->mn" %a, %b : tensor<3x4xf32>
  %y = ten.concat %p, %a along 1 : tensor<3x9xf32>
  func.return %y : tensor<3x9xf32>
}

// -----

// A transposed table whose rows are gathered many times is copied first, so that they are dense.
// CHECK-LABEL: func.func @regathered
// CHECK-NEXT:  %[[T:\w+]] = kern.call @copy
// CHECK-NEXT:  kern.call @gather{{.*}}%[[T]]
func.func @regathered(%x: tensor<32x50xf32>, %i: tensor<400xi32>) -> tensor<400x32xf32> {
  %t = ten.permute %x by [1, 0] : tensor<50x32xf32>
  %rows = ten.gather %t[%i] axes [0] wrap : tensor<400x32xf32>
  func.return %rows : tensor<400x32xf32>
}

// -----

// For a few rows, that would be more work than the gather.
// CHECK-LABEL: func.func @gathered_once
// CHECK-NEXT:  kern.call @gather
// CHECK-NEXT:  func.return
func.func @gathered_once(%x: tensor<32x50xf32>, %i: tensor<40xi32>) -> tensor<40x32xf32> {
  %t = ten.permute %x by [1, 0] : tensor<50x32xf32>
  %rows = ten.gather %t[%i] axes [0] wrap : tensor<40x32xf32>
  func.return %rows : tensor<40x32xf32>
}
