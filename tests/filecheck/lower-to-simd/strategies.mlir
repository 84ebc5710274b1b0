// RUN: backlit-opt %s -p to-cpu --split-input-file | filecheck %s

// Whole vectors go in a loop, and the rest in one masked step.
// CHECK-LABEL: simd.kernel @neg
// CHECK:       scf.for
// CHECK:         simd.load %in[%{{\w+}}] : vector<8xf32>
// CHECK:         arith.negf
// CHECK:       simd.load %in[%{{\w+}} + 16] if %[[MASK:\w+]] : vector<8xf32>
// CHECK:       simd.store %{{\w+}} to %out[%{{\w+}} + 16] if %[[MASK]]
func.func @main(%x: tensor<19xf32>) -> tensor<19xf32> {
  %y = ten.neg %x : tensor<19xf32>
  func.return %y : tensor<19xf32>
}

// -----

// An exponential that two passes over a row need is computed once, and waits on the stack.
// CHECK-LABEL: simd.kernel @sum_exp
// CHECK:       %[[KEPT:\w+]] = simd.local : memref<32xf32>
// CHECK:       %[[E:\w+]] = math.exp
// CHECK-NEXT:  simd.store %[[E]] to %[[KEPT]]
// CHECK-NOT:   math.exp
// CHECK:       simd.load %[[KEPT]]
// CHECK-NEXT:  arith.divf
func.func @main(%x: tensor<3x32xf32>) -> tensor<3x32xf32> {
  %e = ten.exp %x : tensor<3x32xf32>
  %s = ten.reduce add %e over [1] : tensor<3xf32>
  %ss = ten.broadcast %s as [0] : tensor<3x32xf32>
  %y = ten.div %e, %ss : tensor<3x32xf32>
  func.return %y : tensor<3x32xf32>
}

// -----

// A transposed operand is packed by shuffles. The loop over K carries a tile of 6 x 2 vectors.
// CHECK-LABEL:    simd.kernel @matmul
// CHECK-COUNT-24: simd.shuffle
// CHECK:          simd.evict
// CHECK-COUNT-12: math.fma
// CHECK-NEXT:     scf.yield
// CHECK:          math.tanh
func.func @main(%a: tensor<12x24xf32>, %b: tensor<16x24xf32>) -> tensor<12x16xf32> {
  %p = ten.contract "mk,nk->mn" %a, %b : tensor<12x16xf32>
  %y = ten.tanh %p : tensor<12x16xf32>
  func.return %y : tensor<12x16xf32>
}

// -----

// A short epilogue is applied to the sums in their registers.
// CHECK-LABEL:    simd.kernel @matmul_add
// CHECK-NOT:      simd.local
// CHECK-COUNT-12: simd.store %{{\w+}} to %out[
func.func @main(%a: tensor<12x24xf32>, %b: tensor<24x16xf32>, %c: tensor<12x16xf32>) -> tensor<12x16xf32> {
  %p = ten.contract "mk,kn->mn" %a, %b : tensor<12x16xf32>
  %y = ten.add %p, %c : tensor<12x16xf32>
  func.return %y : tensor<12x16xf32>
}

// -----

// A result that no cache holds is streamed, unless its rows end within cache lines.
// CHECK-LABEL: simd.kernel @
// CHECK:       simd.stream
// CHECK-LABEL: simd.kernel @
// CHECK-NOT:   simd.stream
func.func @main(%x: tensor<4096xf32>) -> tensor<2048x4096xf32> {
  %y = ten.broadcast %x as [1] : tensor<2048x4096xf32>
  func.return %y : tensor<2048x4096xf32>
}
func.func @ragged(%x: tensor<4097xf32>) -> tensor<2048x4097xf32> {
  %y = ten.broadcast %x as [1] : tensor<2048x4097xf32>
  func.return %y : tensor<2048x4097xf32>
}
