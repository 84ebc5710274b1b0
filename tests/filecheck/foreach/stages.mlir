// RUN: backlit-opt %s -p fuse | backlit-opt - | filecheck %s --check-prefix=FUSE
// RUN: backlit-opt %s -p 'set-target{kind=cuda},fuse,schedule,plan-memory' | backlit-opt - | filecheck %s --check-prefix=PLAN
// RUN: backlit-opt %s -p to-cpu | backlit-opt - | filecheck %s --check-prefix=SIMD

// Two independent ops become the members of one kernel.
// FUSE:        kern.foreach @[[NAME:\w+]] {
// FUSE:        kern.nest (row: 2, i: 5000)
// FUSE:        {kern.sizes = #ten.ints<[5000, 7]>, kern.lists = #ten.ints<[0, 1, 2, 3]>}
// FUSE:        kern.nest (row: 1, i: 3)
// FUSE:        kern.call @[[NAME]](%m0, %m1, %g0, %g1, %h)
// FUSE-NEXT:   func.return

// A long row takes a launch for each pass. The second adds up the parts that the first left, and
// reads the stored sum back in the place of its two terms.
// PLAN:        kern.foreach @[[SECOND:\w+]] {
// PLAN-NOT:    ten.add
// PLAN:        kern.reduce max %{{\w+}} over (piece: 4)
// PLAN:        kern.foreach @[[FIRST:\w+]] {
// PLAN:        schedule pieces(chunk = 2048, lanes = 4, tasks = 4)
// PLAN:        kern.reduce max %{{\w+}} over (i: 5000) per (piece: 4)
// Donated tensors are updated in place, so only the parts are in the arena.
// PLAN:        host.program @main arena 64
// PLAN:        %[[PARTS:\w+]] = host.temporary at 0 : memref<4xf32>
// PLAN-NEXT:   %[[TABLE:\w+]] = host.table %m0, %m1, %g0, %g1, %h, %m0, %m1, %[[PARTS]], %{{\w+}} inputs 5
// PLAN:        host.launch @[[FIRST]](%[[TABLE]],
// PLAN:        host.launch @[[SECOND]](

// On one thread each row is a single piece, and one launch does both passes.
// SIMD:        simd.kernel @{{\w+}}(%[[REFS:\w+]]: memref<10xi64>,
// SIMD:        simd.load %[[REFS]]
// SIMD:        simd.resolve
// SIMD-NOT:    simd.kernel
func.func @main(%m0: tensor<5000xf32> {ten.replaced_by = 0}, %m1: tensor<7xf32> {ten.replaced_by = 1}, %g0: tensor<5000xf32>, %g1: tensor<7xf32>, %h: tensor<3xf16>)
    -> (tensor<5000xf32>, tensor<7xf32>, tensor<5000xf32>, tensor<7xf32>, tensor<3xf16>) {
  %r:4 = ten.foreach over(%m = [%m0, %m1], %g = [%g0, %g1]) {
    %sum = ten.add %m, %g : tensor<f32>
    %largest = ten.fold max %sum : tensor<f32>
    %scaled = ten.div %sum, %largest : tensor<f32>
    ten.yield %sum, %scaled
  } : tensor<5000xf32>, tensor<7xf32>, tensor<5000xf32>, tensor<7xf32>
  %n = ten.foreach over(%x = [%h]) {
    %y = ten.neg %x : tensor<f16>
    ten.yield %y
  } : tensor<3xf16>
  func.return %r#0, %r#1, %r#2, %r#3, %n : tensor<5000xf32>, tensor<7xf32>, tensor<5000xf32>, tensor<7xf32>, tensor<3xf16>
}
