// RUN: %roundtrip
// RUN: backlit-opt %s -t cuda | filecheck %s --check-prefix=CUDA

// CHECK:      #host.target<cuda, {{.*}} sm = 90>
// CHECK:      simt.publish
// CHECK:      simt.group_begin %sums
// CHECK-NEXT: simt.group_mma %a at %zero down by %b at %zero across 1024 to %sums fresh
// CHECK-NEXT: simt.group_mma %held by %b at %zero to %sums
// CHECK-NEXT: simt.group_commit
// CHECK-NEXT: simt.group_wait 0 for %sums

// CUDA-LABEL: both_ways(
// CUDA:       publish();
// CUDA:       group_begin([[SUMS:\w+]]);
// CUDA-NEXT:  group_mma_bf16<1, 1, 1>([[SUMS]], matrix({{\w+}}, 0, 0), matrix([[B:\w+]], 0, 1024));
// CUDA-NEXT:  group_mma_bf16<0, 0, 0>([[SUMS]], {{\w+}}, matrix([[B]], 0, 0));
// CUDA-NEXT:  group_commit();
// CUDA-NEXT:  group_wait<0>([[SUMS]]);
builtin.module attributes {host.target = #host.target<cuda, sm = 90>} {
  // Hopper gives a block more than 99 KiB.
  simt.kernel @both_ways() grid 1 block 128 shared 200000 {
    %a = simt.shared at 0 : memref<4096xbf16>
    %b = simt.shared at 8192 : memref<8192xbf16>
    %sums = simt.local : memref<64xf32>
    %zero = arith.constant 0 : i32
    simt.publish
    simt.barrier
    %held = simt.load_matrices %a[%zero] : vector<4xi32>
    simt.group_begin %sums
    simt.group_mma %a at %zero down by %b at %zero across 1024 to %sums fresh
    simt.group_mma %held by %b at %zero to %sums
    simt.group_commit
    simt.group_wait 0 for %sums
  }
}
