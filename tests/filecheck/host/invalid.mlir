// RUN: backlit-opt %s --split-input-file --verify-diagnostics

host.program @main arena 64 {
  // expected-error @+1 {{bytes 48 to 80 lie outside the arena, which has 64}}
  %t = host.temporary at 48 : memref<8xf32>
}

// -----

host.program @main arena 64 {
  // expected-error @+1 {{starts at a multiple of 16}}
  %t = host.temporary at 4 : memref<1xf32>
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  // expected-error @+1 {{expected 'host.argument 1' next}}
  %y = host.argument 2 : memref<8xf32>
}

// -----

host.program @main arena 64 {
  %t = host.temporary at 0 : memref<8xf32>
  // expected-error @+1 {{only an argument can be donated}}
  %r = host.result 0 in %t : memref<8xf32>
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  // expected-error @+1 {{its operands give memref<8xf32>}}
  %r = host.result 0 in %x : memref<4xf32>
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  %t = host.temporary at 0 : memref<8xf32>
  // expected-error @+1 {{only if a result takes its place}}
  host.copy %t to %x
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  %c = host.constant 0.0 : memref<8xf32>
  // expected-error @+1 {{a constant cannot be written}}
  host.copy %x to %c
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  %t = host.temporary at 0 : memref<4xf32>
  // expected-error @+1 {{cannot copy 32 bytes to 16}}
  host.copy %x to %t
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  // expected-error @+1 {{there is no kernel @missing}}
  host.launch @missing(%x) -> ()
}

// -----

kern.kernel @k(%a: memref<4xf32>) -> () {}
host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  // expected-error @+1 {{@k takes buffers of [16] bytes, not [32]}}
  host.launch @k(%x) -> ()
}

// -----

host.program @main arena 64 {
  // expected-error @+1 {{a loop runs at least once}}
  host.loop %i to 0 {}
}

// -----

host.program @main arena 0 {
  %x = host.argument 0 : memref<8xf32>
  host.loop %i to 3 {
    // expected-error @+1 {{bytes 32 to 48 lie outside the buffer}}
    %s = host.slice %x at 0 step 16 of %i : memref<4xf32>
  }
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  // expected-error @+1 {{a slice of this size starts at a multiple of 16}}
  %s = host.slice %x at 8 : memref<4xf32>
}

// -----

host.program @main arena 32 {
  %x = host.argument 0 : memref<8xf32>
  %t = host.temporary at 0 : memref<8xf32>
  host.loop %i to 3 {
    // expected-error @+1 {{only temporaries can alternate}}
    %s = host.alternate %x, %t on %i : memref<8xf32>
  }
}

// -----

host.program @main arena 64 {
  %x = host.argument 0 : memref<8xf32>
  %t = host.temporary at 0 : memref<8xf32>
  // expected-error @+1 {{the source must have 16 bytes}}
  host.send %x to %t among 2 of "x"
}

// -----

host.program @main arena 64 {
  // expected-error @+1 {{a program holds only host ops}}
  %c = ten.constant 1.0 : tensor<f32>
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{must be inside a 'host.program'}}
  %t = host.temporary at 0 : memref<8xf32>
  return
}

// -----

func.func @f(%x: tensor<4xi32>) {
  // expected-error @+1 {{a mean over ranks needs floats}}
  %y = ten.all_reduce mean %x : tensor<4xi32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{'i8' is no wire type}}
  %y = ten.all_reduce sum %x wire i8 : tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{the input needs a row for each rank}}
  %y = ten.exchange %x among 3 scatter of "x" : tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<3x3xf32>) {
  // expected-error @+1 {{a share of the result is tensor<2x3xf32>}}
  %y = ten.all_gather %x among 4 : tensor<3x3xf32> -> tensor<8x3xf32>
  return
}

// -----

func.func @f(%x: tensor<f32>) {
  // expected-error @+1 {{a scalar has no shares}}
  %y = ten.reduce_scatter mean %x among 4 : tensor<f32> -> tensor<f32>
  return
}
