// RUN: backlit-opt %s --split-input-file -p 'set-target{kind=cuda},fuse,schedule' | filecheck %s --check-prefix=RULE
// RUN: backlit-opt %s --split-input-file -p to-cuda | filecheck %s

// Whole vectors move 128 bits, and the three points that are left go one by one.
// RULE:        schedule cells(lanes = 4, unroll = 1, blocks = 4)
// CHECK-LABEL: simt.kernel @exp_0
// CHECK-SAME:  grid 4 block 256 {
// CHECK:       %[[V:\w+]] = simt.load %in[%[[AT:\w+]]] : vector<4xf32>
// CHECK-NEXT:  %[[E:\w+]] = math.exp %[[V]] : vector<4xf32>
// CHECK-NEXT:  simt.store %[[E]] to %out[%[[AT]]]
// CHECK:       simt.load %in[%{{\w+}} + 4096] : f32
func.func @main(%x: tensor<4099xf32>) -> tensor<4099xf32> {
  %y = ten.exp %x : tensor<4099xf32>
  func.return %y : tensor<4099xf32>
}

// -----

// A transpose passes through a tile whose rows are one bank longer than 32.
// RULE:        schedule transpose(blocks = 6)
// CHECK-LABEL: simt.kernel @copy_0
// CHECK:       %[[TILE:\w+]] = simt.shared at 0 : memref<1056xf32>
// CHECK:       simt.store %{{\w+}} to %[[TILE]]
// CHECK:       simt.barrier
// CHECK:       simt.load %[[TILE]]
func.func @main(%x: tensor<64x96xf32>) -> tensor<96x64xf32> {
  %y = ten.permute %x by [1, 0] : tensor<96x64xf32>
  func.return %y : tensor<96x64xf32>
}

// -----

// A short row needs only shuffles.
// RULE:          schedule rows({{.*}}team = 8, chunks = 1, resident = 1
// CHECK-LABEL:   simt.kernel @max_0
// CHECK-SAME:    block 256 resident 1 {
// CHECK-COUNT-3: simt.exchange %{{\w+}} xor
// CHECK-NOT:     simt.exchange
// CHECK-NOT:     simt.barrier
// CHECK:         host.program
func.func @main(%x: tensor<100x32xf32>) -> tensor<100xf32> {
  %y = ten.reduce max %x over [1] : tensor<100xf32>
  func.return %y : tensor<100xf32>
}

// -----

// One long row is shared out among blocks, and a second launch adds their shares.
// RULE:        kern.reduce add %{{\w+}} over ({{.*}}) per ({{\w+}}: 128)
// CHECK-LABEL: simt.kernel @sum_0
// CHECK-SAME:  grid 128
// CHECK:       simt.barrier
// CHECK:       host.launch @sum_0(%{{\w+}}) -> (%[[SHARES:\w+]])
// CHECK-NEXT:  host.launch @sum_1(%[[SHARES]])
func.func @main(%x: tensor<1048576xf32>) -> tensor<f32> {
  %y = ten.reduce add %x over [0] : tensor<f32>
  func.return %y : tensor<f32>
}

// -----

// A step of K waits for its own tiles, starts on those three ahead, and multiplies.
// RULE:        schedule product({{.*}}rows = 128, columns = 128, depth = 32, stages = 4
// CHECK-LABEL: simt.kernel @matmul
// CHECK:       simt.async_wait 2
// CHECK-NEXT:  simt.barrier
// CHECK:       simt.async_copy 8 of %in[
// CHECK:       simt.async_copy 8 of %in_1[
// CHECK:       simt.async_commit
// CHECK:       simt.load_matrices %{{\w+}}[%{{\w+}}] : vector<4xi32>
// CHECK:       simt.load_matrices %{{\w+}}[%{{\w+}}] transposed
// CHECK:       simt.mma bf16
// CHECK:       simt.store %{{\w+}} to %out[
func.func @main(%a: tensor<2048x512xbf16>, %b: tensor<512x3072xbf16>) -> tensor<2048x3072xbf16> {
  %c = ten.contract "mk,kn->mn" %a, %b : tensor<2048x3072xbf16>
  func.return %c : tensor<2048x3072xbf16>
}

// -----

// Warps vote on which updates are theirs. The copy of %x before it becomes a kernel too.
// RULE:        schedule owners(
// CHECK-LABEL: simt.kernel @scatter_0
// CHECK:       simt.ballot
// CHECK:       host.program
// CHECK-NOT:   host.copy
// CHECK:       host.launch @copy_0
// CHECK-NEXT:  host.launch @scatter_0
func.func @main(%x: tensor<50x128xf32>, %i: tensor<900xi32>, %u: tensor<900x128xf32>) -> tensor<50x128xf32> {
  %y = ten.scatter add %u into %x[%i] axes [0] wrap : tensor<50x128xf32>
  func.return %y : tensor<50x128xf32>
}
