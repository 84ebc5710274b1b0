// RUN: backlit-opt %s -p fuse --split-input-file --verify-diagnostics

func.func @f(%q: tensor<3x4xf32>, %k: tensor<5x6xf32>) {
  // expected-error @+1 {{of one float type, but has (tensor<3x4xf32>, tensor<5x6xf32>, tensor<5x6xf32>)}}
  %r:3 = ten.attention %q, %k, %k scale 1.0 : tensor<3x6xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<3x4xf32>) {
  // expected-error @+1 {{takes q, k, v}}
  %r:3 = ten.attention %q, %q scale 1.0 : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<3x4xf32>, %m: tensor<3xi1>) {
  // expected-error @+1 {{'mask' is tensor<3xi1>, but must be tensor<3x3xi1>}}
  %r:3 = ten.attention %q, %q, %q scale 1.0 mask %m : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<3x3xf32>) {
  // expected-error @+1 {{a fill needs a mask}}
  %r:3 = ten.attention %q, %q, %q scale 1.0 fill %q : tensor<3x3xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<3x4xf16>, %row: tensor<3xf16>) {
  // expected-error @+1 {{'peak' is tensor<3xf16>, but must be tensor<3xf32>}}
  %r:3 = ten.attention_grad %q, %q, %q, %q, %row, %row, %row scale 1.0 : tensor<3x4xf16>, tensor<3x4xf16>, tensor<3x4xf16>
  func.return
}

// -----

func.func @f(%q: tensor<1x4xf32>) -> tensor<1x4xf32> {
  // expected-error @+1 {{has a length or head size below 2}}
  %r:3 = ten.attention %q, %q, %q scale 1.0 : tensor<1x4xf32>, tensor<1xf32>, tensor<1xf32>
  func.return %r#0 : tensor<1x4xf32>
}

// -----

func.func @f(%q: tensor<3x4xf32>) {
  // expected-error @+1 {{the body takes (tensor<f32>, tensor<i64>), not}}
  %r:3 = ten.attention %q, %q, %q scale 1.0 score(%s) at(%i) {
    ten.yield %s
  } : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<3x4xf32>) {
  // expected-error @+1 {{the region must yield the score and at most a factor}}
  %r:3 = ten.attention %q, %q, %q scale 1.0 score(%s) at(%i, %j) {
    ten.yield %i
  } : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<3x4xf32>) {
  // expected-error @+1 {{the factor depends on the score}}
  %r:3 = ten.attention %q, %q, %q scale 1.0 score(%s) at(%i, %j) {
    ten.yield %s, %s
  } : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

func.func @f(%q: tensor<3x4xf32>) {
  // expected-error @+1 {{not this 'ten.reduce'}}
  %r:3 = ten.attention %q, %q, %q scale 1.0 score(%s) at(%i, %j) with(%a = %q) {
    %sum = ten.reduce add %a over [0, 1] : tensor<f32>
    ten.yield %sum
  } : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}

// -----

kern.kernel @k(%x: memref<128xf32>) -> (%y: memref<128xf32>) {
  kern.nest (i: 32, j: 32, d: 4, e: 4) {
    %q = kern.load %x[4 * i + d] : f32
    %k = kern.load %x[4 * j + d] : f32
    %v = kern.load %x[4 * j + e] : f32
    %s = kern.dot %q, %k over (d: 4) : f32
    %one = kern.constant 1.0 : f32
    %live = kern.index [] if 0 <= i - j < 32 : i1
    // expected-error @+1 {{size must be a power of two from 16}}
    %out, %peak, %total = kern.attention %s, %one, %v (i: 32, j: 32, d: 4, e: 4) blocks %live of 24 : f32, f32, f32
    kern.store %out into %y[4 * i + e]
  }
}

// -----

kern.kernel @k(%x: memref<128xf32>) -> (%y: memref<128xf32>) {
  kern.nest (i: 32, j: 32, d: 4, e: 4) {
    %q = kern.load %x[4 * i + d] : f32
    %k = kern.load %x[4 * j + d] : f32
    %v = kern.load %x[4 * j + e] : f32
    %s = kern.dot %q, %k over (d: 4) : f32
    %one = kern.constant 1.0 : f32
    %live = kern.index [] if 0 <= i - j < 32 : i1
    // expected-error @+1 {{must be an i1}}
    %out, %peak, %total = kern.attention %s, %one, %v (i: 32, j: 32, d: 4, e: 4) blocks %s of 16 : f32, f32, f32
    kern.store %out into %y[4 * i + e]
  }
}

// -----

kern.kernel @k(%x: memref<128xf32>) -> (%y: memref<128xf32>) {
  kern.nest (i: 32, j: 32, d: 4, e: 4) {
    %q = kern.load %x[4 * i + d] : f32
    %k = kern.load %x[4 * j + d] : f32
    %v = kern.load %x[4 * j + e] : f32
    %s = kern.dot %q, %k over (d: 4) : f32
    %one = kern.constant 1.0 : f32
    %live = kern.index [] if 0 <= i - j < 32 : i1
    // expected-error @+1 {{it needs four axes}}
    %out = kern.attention_grad %s, %v (i: 32, j: 32) : f32
    kern.store %out into %y[4 * i + e]
  }
}
