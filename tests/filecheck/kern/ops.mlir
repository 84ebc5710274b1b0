// RUN: %roundtrip

// CHECK-LABEL: kern.kernel @rows
// CHECK-SAME:  (%x: memref<128xf32>) -> (%y: memref<128xf32>, %p: memref<32xf32>) reuses [0, 0] {
// CHECK-NEXT:  kern.nest (s: 2, i: 8, j: 16) schedule rows(inner = 1, lanes = 8) {
// CHECK-NEXT:  %v = kern.load %x[16 * i + j] : f32
// CHECK-NEXT:  %m = kern.reduce max %v over (j: 16) : f32
// CHECK-NEXT:  %d = ten.sub %v, %m : f32
// CHECK-NEXT:  kern.store %d into %y[16 * i + j]
// CHECK-NEXT:  %c = kern.reduce add %d over (i: 8) per (s: 2) : f32
kern.kernel @rows(%x: memref<128xf32>) -> (%y: memref<128xf32>, %p: memref<32xf32>) reuses [0, 0] {
  kern.nest (s: 2, i: 8, j: 16) schedule rows(inner = 1, lanes = 8) {
    %v = kern.load %x[j + i * 16] : f32
    %m = kern.reduce max %v over (j: 16) : f32
    %d = ten.sub %v, %m : f32
    kern.store %d into %y[16 * i + j]
    %c = kern.reduce add %d over (i: 8) per (s: 2) : f32
    kern.store %c into %p[16 * s + j]
  }
}

// CHECK-LABEL: kern.kernel @scatter
// CHECK-SAME:  updates [0] {
// CHECK:       %row = kern.check %n below 5 wrap : i64
// CHECK-NEXT:  %inside = kern.index [] if 0 <= i - j < 3 : i1
// CHECK-NEXT:  %at = kern.index [j floordiv 2] : i32
// CHECK-NEXT:  %zero = kern.constant 0 : i32
// CHECK:       kern.store %v by add over (i: 3) into %y[4 * %row + j]
kern.kernel @scatter(%rows: memref<3xi32>) -> (%y: memref<20xi32>) updates [0] {
  kern.nest (i: 3, j: 4) {
    %n = kern.load %rows[i] : i32
    %row = kern.check %n below 5 wrap : i64
    %inside = kern.index [] if 0 <= i - j < 3 : i1
    %at = kern.index [j floordiv 2] : i32
    %zero = kern.constant 0 : i32
    %v = ten.select %inside, %at, %zero : i32
    kern.store %v by add over (i: 3) into %y[4 * %row + j]
  }
}

// CHECK-LABEL: kern.kernel @two_nests
// CHECK:       kern.nest (i: 2, j: 3, k: 4) scratch %s {
// CHECK:       %b = kern.load %x[j + k - 1] if 0 <= j + k - 1 < 8 : f16
// CHECK-NEXT:  %c = kern.dot %a, %b over (k: 4) flops 48 : f32
// CHECK:       %r = kern.cumulate mul %w over (i: 8) reverse : f32
kern.kernel @two_nests(%x: memref<8xf16>) -> (%y: memref<6xf32>, %z: memref<8xf32>, %s: memref<9xf32>) {
  kern.nest (i: 2, j: 3, k: 4) scratch %s {
    %a = kern.load %x[4 * i + k] : f16
    %b = kern.load %x[j + k - 1] if 0 <= j + k - 1 < 8 : f16
    %c = kern.dot %a, %b over (k: 4) flops 48 : f32
    kern.store %c into %y[3 * i + j]
  }
  kern.nest (i: 8) {
    %v = kern.load %x[i] : f16
    %w = ten.cast %v : f16 -> f32
    %r = kern.cumulate mul %w over (i: 8) reverse : f32
    kern.store %r into %z[i]
  }
}

// CHECK: %new = kern.call @scatter(%i, %old) : tensor<5x4xi32>
func.func @main(%i: tensor<3xi32>, %old: tensor<5x4xi32>) -> tensor<5x4xi32> {
  %new = kern.call @scatter(%i, %old) : tensor<5x4xi32>
  func.return %new : tensor<5x4xi32>
}
