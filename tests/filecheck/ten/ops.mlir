// RUN: %roundtrip

// A constant prints the shortest literal that has its bits.
// CHECK-LABEL: @constants
// CHECK-NEXT: ten.constant 0.1 : tensor<4096x4096xf32>
// CHECK-NEXT: ten.constant [0.0, -0.0, -inf, nan] : tensor<4xbf16>
// CHECK-NEXT: ten.constant {{\[}}[true, false], [false, true]] : tensor<2x2xi1>
// CHECK-NEXT: ten.constant 18446744073709551615 : tensor<ui64>
// CHECK-NEXT: ten.constant "0x0100C07F" : tensor<f32>
// CHECK-NEXT: ten.iota along 1 : tensor<2x3xi32>
func.func @constants() {
  %splat = ten.constant 0.100000001 : tensor<4096x4096xf32>
  %special = ten.constant [0.0, -0.0, -inf, nan] : tensor<4xbf16>
  %nested = ten.constant [[true, false], [false, true]] : tensor<2x2xi1>
  %largest = ten.constant 18446744073709551615 : tensor<ui64>
  %payload = ten.constant "0x0100C07F" : tensor<f32>
  %iota = ten.iota along 1 : tensor<2x3xi32>
  return
}

// Only casts state their operand's type.
// CHECK-LABEL: @elementwise
// CHECK-NEXT: %e = ten.exp %x : tensor<3xf32>
// CHECK-NEXT: %less = ten.lt %x, %e : tensor<3xi1>
// CHECK-NEXT: ten.select %less, %x, %e : tensor<3xf32>
// CHECK-NEXT: ten.cast %x : tensor<3xf32> -> tensor<3xi8>
// CHECK-NEXT: %bits = ten.bitcast %x : tensor<3xf32> -> tensor<3xui32>
// CHECK-NEXT: ten.threefry %bits, %bits, %bits, %bits : tensor<3xui32>
func.func @elementwise(%x: tensor<3xf32>) {
  %e = ten.exp %x : tensor<3xf32> -> tensor<3xf32>
  %less = ten.lt %x, %e : tensor<3xi1>
  %least = ten.select %less, %x, %e : tensor<3xf32>
  %small = ten.cast %x : tensor<3xi8>
  %bits = ten.bitcast %x : tensor<3xui32>
  %hash = ten.threefry %bits, %bits, %bits, %bits : tensor<3xui32>
  return
}

// CHECK-LABEL: @movement
// CHECK-NEXT: ten.broadcast %x as [0, 2] : tensor<2x3xf32> -> tensor<2x5x3xf32>
// CHECK-NEXT: ten.reshape %x : tensor<2x3xf32> -> tensor<6xf32>
// CHECK-NEXT: ten.permute %x by [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
// CHECK-NEXT: ten.reverse %x along [1] : tensor<2x3xf32>
// CHECK-NEXT: ten.slice %x from [1, 0] to [2, 3] step [1, 2] : tensor<2x3xf32> -> tensor<1x2xf32>
// CHECK-NEXT: ten.pad %x with %v low [1, 0] high [0, 2] interior [0, 1] : {{.*}} -> tensor<3x7xf32>
// CHECK-NEXT: ten.concat %x, %x along 1 : {{.*}} -> tensor<2x6xf32>
// CHECK-NEXT: ten.barrier %x, %v id 7 : tensor<2x3xf32>, tensor<f32>
func.func @movement(%x: tensor<2x3xf32>, %v: tensor<f32>) {
  %0 = ten.broadcast %x as [0, 2] : tensor<2x5x3xf32>
  %1 = ten.reshape %x : tensor<6xf32>
  %2 = ten.permute %x by [1, 0] : tensor<3x2xf32>
  %3 = ten.reverse %x along [1] : tensor<2x3xf32>
  %4 = ten.slice %x from [1, 0] to [2, 3] step [1, 2] : tensor<1x2xf32>
  %5 = ten.pad %x with %v low [1, 0] high [0, 2] interior [0, 1] : tensor<3x7xf32>
  %6 = ten.concat %x, %x along 1 : tensor<2x6xf32>
  %7:2 = ten.barrier %x, %v id 7 : tensor<2x3xf32>, tensor<f32>
  return
}

// CHECK-LABEL: @reductions
// CHECK-NEXT: ten.reduce add %x over [0] : tensor<2x3xf32> -> tensor<3xf32>
// CHECK-NEXT: ten.reduce argmax %x over [1] : tensor<2x3xf32> -> tensor<2xi64>
// CHECK-NEXT: ten.cumulate mul %x along 1 : tensor<2x3xf32>
// CHECK-NEXT: ten.cumulate max %x along 0 reverse : tensor<2x3xf32>
// CHECK-NEXT: ten.contract "mk,nk->mn" %x, %x tf32 : {{.*}} -> tensor<2x2xf32>
// CHECK-NEXT: ten.contract "k,k->" %h, %h : tensor<8xbf16>, tensor<8xbf16> -> tensor<f32>
func.func @reductions(%x: tensor<2x3xf32>, %h: tensor<8xbf16>) {
  %0 = ten.reduce add %x over [0] : tensor<3xf32>
  %1 = ten.reduce argmax %x over [1] : tensor<2xi64>
  %2 = ten.cumulate mul %x along 1 : tensor<2x3xf32>
  %3 = ten.cumulate max %x along 0 reverse : tensor<2x3xf32>
  %4 = ten.contract "mk,nk->mn" %x, %x tf32 : tensor<2x2xf32>
  %5 = ten.contract "k,k->" %h, %h : tensor<f32>
  return
}

// CHECK-LABEL: @indexing
// CHECK-NEXT: %rows = ten.gather %x[%i] axes [0] wrap : {{.*}} -> tensor<2x5x3xf32>
// CHECK-NEXT: ten.gather %x[%i] axes [1] batch [0] clamp : {{.*}} -> tensor<2x5xf32>
// CHECK-NEXT: ten.scatter add %rows into %x[%i] axes [0] drop : tensor<2x3xf32>
func.func @indexing(%x: tensor<2x3xf32>, %i: tensor<2x5xi32>) {
  %rows = ten.gather %x[%i] axes [0] wrap : tensor<2x5x3xf32>
  %0 = ten.gather %x[%i] axes [1] batch [0] clamp : tensor<2x5xf32>
  %1 = ten.scatter add %rows into %x[%i] axes [0] drop : tensor<2x3xf32>
  return
}

// Indices print simplified.
// CHECK-LABEL: @compute
// CHECK-NEXT: ten.compute (i: 8) add (k: 3) (%a = %x[i + k - 1] if 0 <= i + k - 1 < 8, %b = %w[k]) {
// CHECK-NEXT:   %p = ten.mul %a, %b : tensor<f32>
// CHECK-NEXT:   ten.yield %p
// CHECK-NEXT: } : tensor<8xf32>, tensor<3xf32> -> tensor<8xf32>
func.func @compute(%x: tensor<8xf32>, %w: tensor<3xf32>) {
  %y = ten.compute (i: 8) add (k: 3) (%a = %x[k - 1 + i] if 0 <= i + k - 1 < 8, %b = %w[k mod 4]) {
    %p = ten.mul %a, %b : tensor<f32>
    ten.yield %p
  } : tensor<8xf32>
  return
}

// CHECK-LABEL: @scan
// CHECK-SAME: {ten.replaced_by = 0 : i64}
// CHECK-NEXT: ten.scan 9 reverse carry(%c = %h) over(%x = %xs) with(%s = %h) {
// CHECK:        ten.yield %sum, %s
// CHECK-NEXT: } : tensor<4xf32>, tensor<9x4xf32>
func.func @scan(%h: tensor<4xf32> {ten.replaced_by = 0}, %xs: tensor<9x4xf32>) -> tensor<4xf32> {
  %last, %all = ten.scan 9 reverse carry(%c = %h) over(%x = %xs) with(%s = %h) {
    %sum = ten.add %c, %x : tensor<4xf32>
    ten.yield %sum, %s
  } : tensor<4xf32>, tensor<9x4xf32>
  return %last : tensor<4xf32>
}
