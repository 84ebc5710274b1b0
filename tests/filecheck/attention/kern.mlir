// RUN: %roundtrip

// CHECK: %out, %peak, %total = kern.attention %s, %one, %v (i: 32, j: 32, d: 4, e: 4) band [0, 32] blocks %live of 16 zeroing : f32, f32, f32
kern.kernel @k(%x: memref<128xf32>) -> (%y: memref<128xf32>) {
  kern.nest (i: 32, j: 32, d: 4, e: 4) {
    %q = kern.load %x[4 * i + d] : f32
    %k = kern.load %x[4 * j + d] : f32
    %v = kern.load %x[4 * j + e] : f32
    %s = kern.dot %q, %k over (d: 4) : f32
    %one = kern.constant 1.0 : f32
    %live = kern.index [] if 0 <= i - j < 32 : i1
    %out, %peak, %total = kern.attention %s, %one, %v (i: 32, j: 32, d: 4, e: 4) band [0, 32] blocks %live of 16 zeroing : f32, f32, f32
    kern.store %out into %y[4 * i + e]
  }
}

// CHECK: %out = kern.attention_grad %s, %v (i: 32, j: 32, d: 4, e: 4) tf32 flops 8192 : f32
kern.kernel @g(%x: memref<128xf32>) -> (%y: memref<128xf32>) {
  kern.nest (i: 32, j: 32, d: 4, e: 4) {
    %q = kern.load %x[4 * i + d] : f32
    %k = kern.load %x[4 * j + d] : f32
    %v = kern.load %x[4 * j + e] : f32
    %s = kern.dot %q, %k over (d: 4) : f32
    %one = kern.constant 1.0 : f32
    %live = kern.index [] if 0 <= i - j < 32 : i1
    %out = kern.attention_grad %s, %v (i: 32, j: 32, d: 4, e: 4) tf32 flops 8192 : f32
    kern.store %out into %y[4 * i + e]
  }
}
