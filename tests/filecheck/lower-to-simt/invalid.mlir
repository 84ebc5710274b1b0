// RUN: backlit-opt %s --split-input-file -p lower-to-simt --verify-diagnostics

// expected-error @+1 {{the kernel has no schedule for CUDA}}
kern.kernel @k(%x: memref<8xf32>) -> (%y: memref<8xf32>) {
  kern.nest (i: 8) schedule rows(inner = 1, lanes = 8, tasks = 1) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}
