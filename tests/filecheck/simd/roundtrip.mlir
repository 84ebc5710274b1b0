// RUN: %roundtrip

// CHECK-LABEL: simd.kernel @memory
// CHECK-SAME:  (%x: memref<64xbf16>, %flags: memref<64xi1>, %y: memref<64xui32>) tasks 4 {
simd.kernel @memory(%x: memref<64xbf16>, %flags: memref<64xi1>, %y: memref<64xui32>) tasks 4 {
  // CHECK-NEXT: %i = simd.task : i64
  %i = simd.task : i64
  // CHECK-NEXT: %w = simd.worker : i64
  %w = simd.worker : i64
  // CHECK-NEXT: %tile = simd.local : memref<8xi32>
  %tile = simd.local : memref<8xi32>
  // CHECK-NEXT: %byte = simd.load %flags[%w + -3] : i8
  %byte = simd.load %flags[%w + -3] : i8
  // CHECK-NEXT: %lane = simd.iota : vector<4xi32>
  %lane = simd.iota : vector<4xi32>
  // CHECK-NEXT: %v = simd.load %tile[%i] : vector<4xi32>
  %v = simd.load %tile[%i] : vector<4xi32>
  // CHECK-NEXT: %m = simd.compare ult %lane, %v : vector<4xi1>
  %m = simd.compare ult %lane, %v : vector<4xi1>
  // CHECK-NEXT: %h = simd.load %x[%i + 8] if %m : vector<4xbf16>
  %h = simd.load %x[%i + 8] if %m : vector<4xbf16>
  // CHECK-NEXT: simd.store %h to %x[%i] if %m
  simd.store %h to %x[%i] if %m
  // CHECK-NEXT: %g = simd.gather %y[%i + %v] if %m : vector<4xi32>
  %g = simd.gather %y[%i + %v] if %m : vector<4xi32>
  // CHECK-NEXT: simd.scatter %g to %y[%i + %lane]{{$}}
  simd.scatter %g to %y[%i + %lane]
  // CHECK-NEXT: simd.prefetch %x[%i + 512]
  simd.prefetch %x[%i + 512]
  // CHECK-NEXT: simd.stream %h to %x[%i + 4]
  simd.stream %h to %x[%i + 4]
  // CHECK-NEXT: simd.evict
  simd.evict
  // CHECK-NEXT: %held = simd.hold %v : vector<4xi32>
  %held = simd.hold %v : vector<4xi32>
  // CHECK-NEXT: %pairs = simd.dot_pairs %held, %g, %held : vector<4xi32>
  %pairs = simd.dot_pairs %held, %g, %held : vector<4xi32>
  // CHECK-NEXT: %floats = simd.view %tile : memref<8xf32>
  %floats = simd.view %tile : memref<8xf32>
  // CHECK-NEXT: %bad = simd.any %m : i1
  %bad = simd.any %m : i1
  // CHECK-NEXT: scf.if %bad {
  // CHECK-NEXT: simd.fail 2 "out of range"
  scf.if %bad {
    simd.fail 2 "out of range"
  }
}

// CHECK-LABEL: simd.kernel @lanes() tasks 1 {
simd.kernel @lanes() tasks 1 {
  // CHECK-NEXT: %a = arith.constant 0xff800000 : f32
  %a = arith.constant 0xff800000 : f32
  // CHECK-NEXT: %v = simd.splat %a : vector<4xf32>
  %v = simd.splat %a : vector<4xf32>
  // CHECK-NEXT: %b = simd.extract %v[3] : f32
  %b = simd.extract %v[3] : f32
  // CHECK-NEXT: %p = simd.pack %a, %b : vector<2xf32>
  %p = simd.pack %a, %b : vector<2xf32>
  // CHECK-NEXT: %s = simd.shuffle %v, %v by [7, 0] : vector<2xf32>
  %s = simd.shuffle %v, %v by [7, 0] : vector<2xf32>
  // CHECK-NEXT: %m = simd.compare ne %p, %s : vector<2xi1>
  %m = simd.compare ne %p, %s : vector<2xi1>
  // CHECK-NEXT: %c = simd.select %m, %p, %s : vector<2xf32>
  %c = simd.select %m, %p, %s : vector<2xf32>
  // CHECK-NEXT: %n = simd.convert unsigned %c : vector<2xf32> -> vector<2xi8>
  %n = simd.convert unsigned %c : vector<2xf32> -> vector<2xi8>
  // CHECK-NEXT: %h = simd.convert %a : f32 -> f16
  %h = simd.convert %a : f32 -> f16
  // CHECK-NEXT: %r = simd.round %c to bf16 : vector<2xf32>
  %r = simd.round %c to bf16 : vector<2xf32>
  // CHECK-NEXT: %f = simd.math fmod %a, %b : f32
  %f = simd.math fmod %a, %b : f32
}

// CHECK-LABEL: simd.kernel @empty() tasks 0 {
simd.kernel @empty() tasks 0 {
}
