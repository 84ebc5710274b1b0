// RUN: backlit-opt %s --split-input-file -p lower-to-simd --verify-diagnostics

// expected-error @+1 {{a CPU has no strategy 'cells'}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule cells(lanes = 4, unroll = 1, blocks = 2) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{'rows' takes inner, lanes, unroll, pieces, tasks}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule rows(inner = 1, lanes = 8, tasks = 1) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{lanes cannot be 3}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule rows(inner = 1, lanes = 3, unroll = 1, pieces = 1, tasks = 1) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{pieces cannot be 0}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule rows(inner = 1, lanes = 8, unroll = 1, pieces = 0, tasks = 1) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{it needs two axes}}
kern.kernel @k(%x: memref<2048xf32>) -> (%y: memref<2048xf32>) {
  kern.nest (i: 2048) schedule squares(lanes = 8, side = 8, tasks = 1) {
    %v = kern.load %x[i] : f32
    kern.store %v into %y[i]
  }
}

// -----

// expected-error @+1 {{elements of scratch}}
kern.kernel @k(%a: memref<64xf32>, %b: memref<64xf32>) -> (%y: memref<64xf32>) {
  kern.nest (i: 8, j: 8, k: 8) schedule product(swap = 0, lanes = 8, tile_rows = 8,
      tile_vectors = 1, rounds = 1, rows = 8, columns = 8, strip = 8, depth = 8, terms = 8,
      packs_left = 0, packs_right = 1, copies_left = 0, by_rows = 1, tasks = 1) {
    %l = kern.load %a[8 * i + k] : f32
    %r = kern.load %b[8 * j + k] : f32
    %p = kern.dot %l, %r over (k: 8) : f32
    kern.store %p into %y[8 * i + j]
  }
}
