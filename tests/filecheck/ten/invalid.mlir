// RUN: backlit-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2x3xf32>, %y: tensor<3x2xf32>) {
  // expected-error @+1 {{but has (tensor<2x3xf32>, tensor<3x2xf32>)}}
  %r = ten.add %x, %y : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{takes 2 operands, not 1}}
  %r = ten.add %x : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{but has tensor<2x3xf32>}}
  %r = ten.and %x, %x : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{its operands give tensor<2x3xi1>}}
  %r = ten.lt %x, %x : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{needs an i1 condition}}
  %r = ten.select %x, %x, %x : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{needs types of one width}}
  %r = ten.bitcast %x : tensor<2x3xf16>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{is given (tensor<2x3xf32>), but states (tensor<6xf32>)}}
  %r = ten.neg %x : tensor<6xf32> -> tensor<6xf32>
  return
}

// -----

func.func @f(%x: tensor<?xf32>) {
  // expected-error @+1 {{needs a static shape}}
  %r = ten.neg %x : tensor<?xf32>
  return
}

// -----

func.func @f(%x: tensor<2xi7>) {
  // expected-error @+1 {{tensor<2xi7> is not supported}}
  %r = ten.neg %x : tensor<2xi7>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{300 is no value of i8}}
  %r = ten.constant 300 : tensor<i8>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{the literal has the shape [2]}}
  %r = ten.constant [1, 2] : tensor<3xi8>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{the literal has 2 bytes, and needs 4 or 12}}
  %r = ten.constant "0x0000" : tensor<3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{the result has no axis 1}}
  %r = ten.iota along 1 : tensor<3xi8>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{cannot broadcast tensor<2x3xf32> as axes [1, 0]}}
  %r = ten.broadcast %x as [1, 0] : tensor<3x2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{cannot reshape tensor<2x3xf32> to tensor<5xf32>}}
  %r = ten.reshape %x : tensor<5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{[0, 0] are not distinct axes}}
  %r = ten.permute %x by [0, 0] : tensor<2x2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{its operands give tensor<3x2xf32>}}
  %r = ten.permute %x by [1, 0] : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{[2] are not distinct axes}}
  %r = ten.reverse %x along [2] : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{the slice 0:4:1 does not fit}}
  %r = ten.slice %x from [0, 0] to [2, 4] step [1, 1] : tensor<2x4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{is padded with tensor<f32>}}
  %r = ten.pad %x with %x low [0, 0] high [0, 0] interior [0, 0] : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{padding cannot be negative}}
  %r = ten.pad %x with %v low [-1, 0] high [0, 0] interior [0, 0] : tensor<1x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %y: tensor<3x2xf32>) {
  // expected-error @+1 {{cannot concatenate}}
  %r = ten.concat %x, %y along 0 : tensor<5x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{its operands give tensor<2x3xf32>}}
  %r = ten.barrier %x id 0 : tensor<6xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{'mean' is no way to combine elements}}
  %r = ten.reduce mean %x over [0] : tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{argmax needs one axis}}
  %r = ten.reduce argmax %x over [0, 1] : tensor<i64>
  return
}

// -----

func.func @f(%x: tensor<3xi1>) {
  // expected-error @+1 {{cannot add i1}}
  %r = ten.cumulate add %x along 0 : tensor<3xi1>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{'k' is both 3 and 2}}
  %r = ten.contract "mk,kn->mn" %x, %x : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{'n' must stand once in each of two or three terms}}
  %r = ten.contract "mk,nk->m" %x, %x : tensor<2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{indices must be integers}}
  %r = ten.gather %x[%x] axes [0] wrap : tensor<2x3x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %i: tensor<5xi32>) {
  // expected-error @+1 {{must start with axes [0]}}
  %r = ten.gather %x[%i] axes [1] batch [0] wrap : tensor<5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %i: tensor<5xi32>) {
  // expected-error @+1 {{'fill' is no mode}}
  %r = ten.gather %x[%i] axes [0] fill : tensor<5x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %i: tensor<5xi32>) {
  // expected-error @+1 {{the updates are tensor<2x3xf32>, but must be tensor<5x3xf32>}}
  %r = ten.scatter add %x into %x[%i] axes [0] wrap : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{the index i + 1 can be 3, outside axis 1}}
  %r = ten.compute (i: 3) (%a = %x[0, i + 1]) {
    ten.yield %a
  } : tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{an index may only be multiplied by a number}}
  %r = ten.compute (i: 2) (%a = %x[i * i, 0]) {
    ten.yield %a
  } : tensor<2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{the body takes rank-0 elementwise ops, not 'ten.reshape'}}
  %r = ten.compute () (%a = %x[0, 0]) {
    %b = ten.reshape %a : tensor<1xf32>
    ten.yield %a
  } : tensor<f32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{must have the scan's length, 5}}
  %r = ten.scan 5 over(%row = %x) {
    ten.yield %row
  } : tensor<5x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{the carries are (tensor<2x3xf32>) but become (tensor<2x3xf16>)}}
  %r = ten.scan 5 carry(%c = %x) {
    %h = ten.cast %c : tensor<2x3xf16>
    ten.yield %h
  } : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{uses a value from outside the body}}
  %r = ten.scan 5 carry(%c = %x) {
    ten.yield %x
  } : tensor<2x3xf32>
  return
}

// -----

// expected-error @+1 {{in the signature of @f, tensor<2xi7> is not supported}}
func.func @f(%unused: tensor<2xi7>) {
  return
}
