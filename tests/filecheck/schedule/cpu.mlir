// RUN: backlit-opt %s -p fuse,schedule --split-input-file | filecheck %s

// A sum of columns becomes partial sums, and a second kernel that finishes with what followed it.
// CHECK-LABEL: kern.kernel @sum_0
// CHECK-NEXT:  kern.nest (i: 8, j: 4096, k: 40) schedule rows(inner = 1, lanes = 16,
// CHECK:       kern.reduce add %{{\w+}} over (j: 4096) per (i: 8)
// CHECK-NEXT:  kern.store %{{\w+}} into %out[40 * i + k]
// CHECK:       kern.nest (i: 8, j: 40) schedule columns(
// CHECK:       ten.sqrt
// CHECK:       %[[PARTS:\w+]] = kern.call @sum_0(%x) : tensor<320xf32>
// CHECK-NEXT:  kern.call @sum_sqrt_1(%[[PARTS]])
builtin.module attributes {host.target = #host.target<cpu, vector_bytes = 64, registers = 32, threads = 2>} {
  func.func @main(%x: tensor<4096x40xf32>) -> tensor<40xf32> {
    %s = ten.reduce add %x over [0] : tensor<40xf32>
    %y = ten.sqrt %s : tensor<40xf32>
    func.return %y : tensor<40xf32>
  }
}

// -----

// With 16 registers a tile is 6 rows by 2 vectors. Its panels are scratch: an unused result.
// CHECK-LABEL: kern.kernel @matmul
// CHECK-NEXT:  product(swap = 0, lanes = 8, tile_rows = 6, tile_vectors = 2, {{.*}}packs_left = 0, packs_right = 1, {{.*}} scratch %scratch
// CHECK:       %y, %{{\w+}} = kern.call @matmul
func.func @main(%a: tensor<96x80xf32>, %b: tensor<80x64xf32>) -> tensor<96x64xf32> {
  %y = ten.contract "mk,kn->mn" %a, %b : tensor<96x64xf32>
  func.return %y : tensor<96x64xf32>
}

// -----

// A result may overwrite an input that is read in step with it, but not one that is transposed.
// CHECK-LABEL: kern.kernel @add
// CHECK-SAME:  reuses [0, 1] {
// CHECK-NEXT:  schedule squares(
func.func @main(%a: tensor<32x32xf32>, %b: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %t = ten.permute %a by [1, 0] : tensor<32x32xf32>
  %y = ten.add %t, %b : tensor<32x32xf32>
  func.return %y : tensor<32x32xf32>
}

// -----

// Weights that every step of a loop multiplies by are packed once, before it.
// CHECK-LABEL: func.func @recurrence
// CHECK-NEXT:  %[[PACKED:\w+]] = kern.call @copy{{\w*}}(%w)
// CHECK-NEXT:  ten.scan 9 {{.*}}%[[INSIDE:\w+]] = %[[PACKED]])
// CHECK-NEXT:  %next = kern.call @matmul{{\w*}}(%h, %[[INSIDE]]) : tensor<6x40xf32>{{$}}
func.func @recurrence(%first: tensor<6x40xf32>, %w: tensor<40x40xf32>) -> tensor<6x40xf32> {
  %last = ten.scan 9 carry(%h = %first) with(%v = %w) {
    %next = ten.contract "bk,nk->bn" %h, %v : tensor<6x40xf32>
    ten.yield %next
  } : tensor<6x40xf32>
  func.return %last : tensor<6x40xf32>
}

// -----

// A vector times a matrix is a dot too. Its vectors run along K, as the matrix lies in memory.
// CHECK:      schedule thin(swap = 0, along_k = 1, lanes = 8, rows = 1,
// CHECK:      kern.dot
func.func @main(%x: tensor<64xf32>, %w: tensor<96x64xf32>) -> tensor<96xf32> {
  %y = ten.contract "k,nk->n" %x, %w : tensor<96xf32>
  func.return %y : tensor<96xf32>
}
