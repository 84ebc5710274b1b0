// RUN: backlit-opt %s --split-input-file -p lower-to-simt --verify-diagnostics

// expected-error @+1 {{CUDA has no strategy 'columns'}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule columns(inner = 1, lanes = 8, tasks = 1) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{'cells' takes lanes, unroll, blocks}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule cells(lanes = 4, blocks = 2) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{lanes cannot be 3}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule cells(lanes = 3, unroll = 1, blocks = 3) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{these numbers need blocks = 4}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule cells(lanes = 2, unroll = 1, blocks = 2) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{it needs two axes}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule transpose(blocks = 2) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}
