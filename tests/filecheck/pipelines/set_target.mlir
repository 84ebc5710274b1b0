// RUN: backlit-opt %s -p set-target | filecheck %s --check-prefix=KEPT
// RUN: backlit-opt %s -p 'set-target{kind=cpu threads=3 vector-bytes=16 slow-l3=0}' | filecheck %s --check-prefix=SOME
// RUN: backlit-opt %s -p 'set-target{kind=cuda sm=90},set-target{registers=128},to-cuda' | filecheck %s --check-prefix=GPU
// RUN: backlit-opt %s -p 'fuse,set-target{vector_bytes=32}' | filecheck %s --check-prefix=FUSED
// RUN: not backlit-opt %s -p 'fuse,schedule,set-target{threads=128}' 2>&1 | filecheck %s --check-prefix=LATE
// RUN: not backlit-opt %s -p 'set-target{sm=90}' 2>&1 | filecheck %s --check-prefix=FOREIGN
// RUN: not backlit-opt %s -p 'set-target{threads=0}' 2>&1 | filecheck %s --check-prefix=RANGE

// Options override the module's target, and another kind starts from its own defaults.
// KEPT:    <cpu, vector_bytes = 64, registers = 32, threads = 64, slow_l3 = 1>
// SOME:    <cpu, vector_bytes = 16, registers = 32, threads = 3>
// GPU:     <cuda, vector_bytes = 16, registers = 128, threads = 132, sm = 90>
// FUSED:   <cpu, vector_bytes = 32, registers = 32, threads = 64, slow_l3 = 1>
// LATE:    error: the module is already scheduled
// FOREIGN: error: a target of the kind cpu has no sm
// RANGE:   error: a target has 1 to 4096 threads
builtin.module attributes {host.target = #host.target<cpu, vector_bytes = 64, registers = 32, threads = 64, slow_l3 = 1>} {
  func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
    %y = ten.sin %x : tensor<64xf32>
    func.return %y : tensor<64xf32>
  }
}
