// RUN: backlit-opt %s -p set-target | filecheck %s --check-prefix=KEPT
// RUN: backlit-opt %s -p 'set-target{kind=cpu threads=3 vector-bytes=16 slow-l3=0}' | filecheck %s --check-prefix=SOME
// RUN: backlit-opt %s -p 'set-target{kind=cuda sm=90},set-target{registers=128},to-cuda' | filecheck %s --check-prefix=GPU
// RUN: backlit-opt %s -p 'fuse,set-target{vector_bytes=32}' | filecheck %s --check-prefix=FUSED
// RUN: not backlit-opt %s -p 'fuse,schedule,set-target{threads=128}' 2>&1 | filecheck %s --check-prefix=LATE
// RUN: not backlit-opt %s -p 'set-target{sm=90}' 2>&1 | filecheck %s --check-prefix=FOREIGN
// RUN: not backlit-opt %s -p 'set-target{threads=0}' 2>&1 | filecheck %s --check-prefix=RANGE
// RUN: backlit-opt %s -p 'set-target{slow_l3=0},set-target{slow_l3=1}' | filecheck %s --check-prefix=KEPT
// RUN: backlit-opt %s -p 'set-target{vector_units=1 fma=0 l2_bytes=4096 l3_bytes=8192 cache_bandwidth=5 memory_bandwidth=3}' | backlit-opt - | filecheck %s --check-prefix=ALL
// RUN: not backlit-opt %s -p 'set-target{l2_bytes=0}' 2>&1 | filecheck %s --check-prefix=EMPTY
// RUN: not backlit-opt %s -p 'set-target{kind=cuda slow_l3=1}' 2>&1 | filecheck %s --check-prefix=NO_L3

// Options override the module's target, and another kind starts from its own defaults.
// KEPT:    <cpu, vector_bytes = 64, registers = 32, threads = 64, cache_bandwidth = 8>
// SOME:    <cpu, vector_bytes = 16, registers = 32, threads = 3>
// GPU:     <cuda, vector_bytes = 16, registers = 128, threads = 132, sm = 90>
// FUSED:   <cpu, vector_bytes = 32, registers = 32, threads = 64, cache_bandwidth = 8>
// LATE:    error: the module is already scheduled
// FOREIGN: error: a target of the kind cpu has no sm
// RANGE:   error: a target has 1 to 4096 threads
// ALL:     threads = 64, vector_units = 1, fma = 0, l2_bytes = 4096, l3_bytes = 8192, cache_bandwidth = 5, memory_bandwidth = 3>
// EMPTY:   error: a target's l2_bytes is from 1 to
// NO_L3:   error: a target of the kind cuda has no slow_l3
builtin.module attributes {host.target = #host.target<cpu, vector_bytes = 64, registers = 32, threads = 64, slow_l3 = 1>} {
  func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
    %y = ten.sin %x : tensor<64xf32>
    func.return %y : tensor<64xf32>
  }
}
