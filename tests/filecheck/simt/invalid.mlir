// RUN: backlit-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{a grid has 0 to 2^31 - 1 blocks}}
simt.kernel @k() grid 2147483648 block 32 {
}

// -----

// expected-error @+1 {{a block has 1 to 1024 threads}}
simt.kernel @k() grid 1 block 1025 {
}

// -----

// expected-error @+1 {{at most 99 KiB of shared memory}}
simt.kernel @k() grid 1 block 32 shared 101377 {
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  // expected-error @+1 {{the result is i64, but its operands give i32}}
  %b = simt.block : i64
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  // expected-error @+1 {{kernels are numbered from 1}}
  simt.announce 0
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  // expected-error @+1 {{starts at a multiple of 16}}
  %s = simt.shared at 8 : memref<4xf32>
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  // expected-error @+1 {{bytes 16 to 272 lie outside the kernel's 256}}
  %s = simt.shared at 16 : memref<64xf32>
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  // expected-error @+1 {{'down' is no way to name a lane}}
  %r = simt.exchange %t down %t : i32
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  %v = simt.splat %t : vector<2xi32>
  // expected-error @+1 {{lanes exchange scalars}}
  %r = simt.exchange %v xor %t : vector<2xi32>
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  // expected-error @+1 {{a vote is an i1}}
  %r = simt.ballot %t : i32
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  %s = simt.shared at 0 : memref<64xf32>
  // expected-error @+1 {{a copy moves 4, 8 or 16 bytes}}
  simt.async_copy 3 of %x[%t] to %s[%t]
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  %s = simt.shared at 0 : memref<64xf32>
  // expected-error @+1 {{the source must be in global memory}}
  simt.async_copy 1 of %s[%t] to %s[%t]
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  // expected-error @+1 {{from 0 to 63 groups}}
  simt.async_wait -1
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  // expected-error @+1 {{expected a buffer from 'simt.shared'}}
  %r = simt.load_matrices %x[%t] : vector<4xi32>
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  // expected-error @+1 {{takes vector<4xi32>, vector<2xi32> and vector<4xf32>}}
  %r = simt.mma f16 %t, %t, %t : i32
}

// -----

simt.kernel @k(%x: memref<64xf32>) grid 1 block 32 shared 256 {
  %t = simt.thread : i32
  // expected-error @+1 {{'f8' is no precision of the tensor cores}}
  %r = simt.mma f8 %t, %t, %t : i32
}

// -----

simt.kernel @k() grid 1 block 128 {
  // expected-error @+1 {{warpgroups need a 'host.target' with sm = 90}}
  simt.group_commit
}

// -----

builtin.module attributes {host.target = #host.target<cuda, sm = 90>} {
  simt.kernel @k() grid 1 block 128 {
    %sums = simt.local : memref<24xf32>
    // expected-error @+1 {{sums are 16, 32, 64 or 128 local f32}}
    simt.group_begin %sums
  }
}

// -----

builtin.module attributes {host.target = #host.target<cuda, sm = 90>} {
  simt.kernel @k() grid 1 block 128 shared 16384 {
    %a = simt.shared at 512 : memref<4096xf16>
    %sums = simt.local : memref<32xf32>
    %zero = arith.constant 0 : i32
    // expected-error @+1 {{a matrix's buffer starts at a whole KiB}}
    simt.group_mma %a at %zero by %a at %zero to %sums
  }
}

// -----

simt.kernel @k() grid 2 block 32 {
  // expected-error @+1 {{this needs a 'cooperative' kernel}}
  simt.grid_barrier
}

// -----

// expected-error @+1 {{a multiprocessor for each block}}
simt.kernel @k() grid 133 block 32 cooperative {
}
