// RUN: %roundtrip
// RUN: backlit-opt %s -t cuda | filecheck %s --check-prefix=CUDA

// CHECK-LABEL: simt.kernel @lanes(%x: memref<64xf32>) grid 2 block 32 resident 1 {
// CHECK-NEXT:    simt.announce 1
// CHECK-NEXT:    %t = simt.thread : i32
// CHECK-NEXT:    %b = simt.block : i32
// CHECK:         %partner = simt.exchange %v xor %b : f32
// CHECK-NEXT:    %earlier = simt.exchange %partner up %b : f32
// CHECK-NEXT:    %named = simt.exchange %earlier from %b : f32
// CHECK:         %votes = simt.ballot %low : i32

// CUDA:       typedef Vector<f32, 4> f32x4;
// CUDA:       __launch_bounds__(32, 1)
// CUDA-LABEL: lanes(const u64 *table, u64 ref0) {
// CUDA-NEXT:    auto [[X:\w+]] = bl_global<f32>(table, ref0, 64);
// CUDA-NEXT:    bl_announce(table, 1);
// CUDA-NEXT:    i32 [[T:\w+]] = threadIdx.x;
// CUDA-NEXT:    i32 [[B:\w+]] = blockIdx.x;
// CUDA-NEXT:    f32 [[V:\w+]] = load([[X]], [[T]]);
// CUDA-NEXT:    __shfl_xor_sync(0xffffffff, (f32)[[V]], [[B]]);
// CUDA-NEXT:    __shfl_up_sync(
// CUDA-NEXT:    __shfl_sync(
// CUDA-NEXT:    i1 [[LOW:\w+]] = [[T]] < [[B]];
// CUDA-NEXT:    i32 [[VOTES:\w+]] = __ballot_sync(0xffffffff, [[LOW]]);
// A vector under one condition for all its lanes is still one access.
// CUDA-NEXT:    f32x4 [[FOUR:\w+]] = [[LOW]] ? load<4>([[X]], [[VOTES]]) : f32x4{};
// CUDA-NEXT:    if ([[LOW]]) store([[X]], [[VOTES]] + 4, [[FOUR]]);
simt.kernel @lanes(%x: memref<64xf32>) grid 2 block 32 resident 1 {
  simt.announce 1
  %t = simt.thread : i32
  %b = simt.block : i32
  %v = simt.load %x[%t] : f32
  %partner = simt.exchange %v xor %b : f32
  %earlier = simt.exchange %partner up %b : f32
  %named = simt.exchange %earlier from %b : f32
  %low = simt.compare lt %t, %b : i1
  %votes = simt.ballot %low : i32
  %mask = simt.splat %low : vector<4xi1>
  %four = simt.load %x[%votes] if %mask : vector<4xf32>
  simt.store %four to %x[%votes + 4] if %mask
}

// CHECK-LABEL: simt.kernel @tensor(%x: memref<256xbf16>) grid 1 block 32 shared 528 {
// CHECK:         %tile = simt.shared at 16 : memref<256xbf16>
// CHECK:         simt.async_copy 8 of %x[%at] to %tile[%at] if %all
// CHECK-NEXT:    simt.async_commit
// CHECK-NEXT:    simt.async_wait 0
// CHECK-NEXT:    simt.barrier
// CHECK-NEXT:    %a = simt.load_matrices %tile[%at] : vector<4xi32>
// CHECK-NEXT:    %two = simt.load_matrices %tile[%at] transposed : vector<4xi32>
// CHECK:         %d = simt.mma bf16 %a, %b, %c : vector<4xf32>

// CUDA-LABEL: tensor(const u64 *table, u64 ref0) {
// CUDA:         auto [[TILE:\w+]] = bl_shared<bf16>(16, 256);
// CUDA:         async_copy<8>([[TILE]], [[AT:\w+]], p0, [[AT]], 1);
// CUDA-NEXT:    async_commit();
// CUDA-NEXT:    async_wait<0>();
// CUDA-NEXT:    __syncthreads();
// CUDA-NEXT:    i32x4 [[A:\w+]] = load_matrices([[TILE]], [[AT]]);
// CUDA-NEXT:    load_transposed_matrices([[TILE]], [[AT]]);
// CUDA:         mma_bf16([[A]],
simt.kernel @tensor(%x: memref<256xbf16>) grid 1 block 32 shared 528 {
  %t = simt.thread : i32
  %tile = simt.shared at 16 : memref<256xbf16>
  %c8 = arith.constant 8 : i32
  %at = arith.muli %t, %c8 : i32
  %all = arith.constant true
  simt.async_copy 8 of %x[%at] to %tile[%at] if %all
  simt.async_commit
  simt.async_wait 0
  simt.barrier
  %a = simt.load_matrices %tile[%at] : vector<4xi32>
  %two = simt.load_matrices %tile[%at] transposed : vector<4xi32>
  %b = simt.shuffle %two, %two by [0, 1] : vector<2xi32>
  %zero = arith.constant 0.0 : f32
  %c = simt.splat %zero : vector<4xf32>
  %d = simt.mma bf16 %a, %b, %c : vector<4xf32>
}

// CHECK-LABEL: simt.kernel @together() grid 2 block 32 cooperative {
// CHECK-NEXT:    simt.grid_barrier
// CUDA-LABEL:  together(
// CUDA-NEXT:     grid_barrier();
simt.kernel @together() grid 2 block 32 cooperative {
  simt.grid_barrier
}
