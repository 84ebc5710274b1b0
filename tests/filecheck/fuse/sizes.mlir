// RUN: backlit-opt %s -p fuse --split-input-file | filecheck %s

// Joining a varying batch and length, and splitting them again, needs no division and no kernel.
// CHECK-LABEL: kern.kernel
// CHECK-NEXT:  kern.nest (i: {b}, j: {t})
// CHECK-NEXT:  kern.load %in[{b} * j + i]
// CHECK:       kern.store {{.*}}[{t} * i + j]
// CHECK-NOT:   kern.kernel
#b = #ten.dim<1 to 8>
#t = #ten.dim<1 to 100>
func.func @main(%x: tensor<{t}x{b}xf32>) -> tensor<{b * t}xf32> {
  %p = ten.permute %x by [1, 0] : tensor<{b}x{t}xf32>
  %f = ten.reshape %p : tensor<{b * t}xf32>
  %y = ten.neg %f : tensor<{b * t}xf32>
  func.return %y : tensor<{b * t}xf32>
}

// -----

// A reversal counts from the real end, and the padding after it is a guard at the real size.
// CHECK-LABEL: kern.kernel
// CHECK-NEXT:  kern.nest (i: {t + 2})
// CHECK-NEXT:  kern.load %in[-i + {t - 1}] if 0 <= i < {t}
// CHECK-NOT:   kern.kernel
#t = #ten.dim<1 to 100>
func.func @main(%x: tensor<{t}xf32>) -> tensor<{t + 2}xf32> {
  %zero = ten.constant 0.0 : tensor<f32>
  %r = ten.reverse %x along [0] : tensor<{t}xf32>
  %y = ten.pad %r with %zero low [0] high [2] interior [0] : tensor<{t + 2}xf32>
  func.return %y : tensor<{t + 2}xf32>
}
