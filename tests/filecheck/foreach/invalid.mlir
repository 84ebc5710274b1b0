// RUN: backlit-opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<3xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{column 1 has tensor<4xf32>, not tensor<3xf32>}}
  %r = ten.foreach over(%x = [%a], %y = [%b]) {
    ten.yield %x
  } : tensor<3xf32>
  func.return
}

// -----

func.func @f(%a: tensor<3xf32>) {
  // expected-error @+1 {{columns of one length}}
  %r = ten.foreach over(%x = [%a], %y = [%a, %a]) {
    ten.yield %x
  } : tensor<3xf32>
  func.return
}

// -----

func.func @f(%a: tensor<3xf32>) {
  // expected-error @+1 {{tensor<3xf32> must have rank 0, or an element for each row}}
  %r = ten.foreach over(%x = [%a]) with(%c = %a) {
    ten.yield %x
  } : tensor<3xf32>
  func.return
}

// -----

func.func @f(%a: tensor<3xf32>) {
  // expected-error @+1 {{the body takes rank-0 elementwise ops, not 'ten.broadcast'}}
  %r = ten.foreach over(%x = [%a]) {
    %y = ten.broadcast %x as [] : tensor<3xf32>
    ten.yield %x
  } : tensor<3xf32>
  func.return
}

// -----

func.func @f(%x: tensor<f32>) {
  // expected-error @+1 {{it must stand in a 'ten.foreach'}}
  %r = ten.fold add %x : tensor<f32>
  func.return
}

// -----

kern.foreach @zeros {
  kern.kernel @member() -> (%y: memref<12xf32>) {
    kern.nest (row: 2, i: 12) {
      %zero = kern.constant 0.0 : f32
      kern.store %zero into %y[i]
    }
  } {kern.sizes = #ten.ints<[12, 7]>, kern.lists = #ten.ints<[0]>}
}
func.func @f() {
  // expected-error @+1 {{the tensors do not match the rows of @zeros}}
  %r:2 = kern.call @zeros() : tensor<12xf32>, tensor<8xf32>
  func.return
}

// -----

host.program @main arena 0 {
  %x = host.argument 0 : memref<4xf32>
  // expected-error @+1 {{an argument can be written only if a result takes its place}}
  %table = host.table %x inputs 0 : memref<1xi64>
}
