// RUN: backlit-opt %s -p plan-memory | filecheck %s

// The planner looks only at what a kernel allows: @map may overwrite its input, @mix may not, and
// @bump updates its result, which starts as the call's last operand.
kern.kernel @map(%a: memref<16xf32>) -> (%b: memref<16xf32>) reuses [0, 0] {}
kern.kernel @mix(%a: memref<16xf32>) -> (%b: memref<16xf32>) {}
kern.kernel @bump() -> (%b: memref<16xf32>) updates [0] {}

// Four temporaries need room for two: one is overwritten, and a dead one's place is used again.
// CHECK-LABEL: @reuse arena 128
// CHECK:       host.launch @mix(%x) -> (%[[A:\w+]])
// CHECK-NEXT:  host.launch @map(%[[A]]) -> (%[[A]])
// CHECK-NEXT:  %[[B:\w+]] = host.temporary at 64
// CHECK-NEXT:  host.launch @mix(%[[A]]) -> (%[[B]])
// CHECK-NEXT:  host.temporary at 0
// CHECK-NOT:   host.copy
func.func @reuse(%x: tensor<16xf32>) -> tensor<4x4xf32> {
  %a = kern.call @mix(%x) : tensor<16xf32>
  %b = kern.call @map(%a) : tensor<16xf32>
  %c = kern.call @mix(%b) : tensor<16xf32>
  %d = kern.call @mix(%c) : tensor<16xf32>
  %e = kern.call @mix(%d) : tensor<16xf32>
  %f = ten.reshape %e : tensor<4x4xf32>
  return %f : tensor<4x4xf32>
}

// An argument that is not donated is never written, and a value returned twice is two buffers.
// CHECK-LABEL: @borrowed arena 0
// CHECK:       %[[R:\w+]] = host.result 0
// CHECK-NEXT:  %[[S:\w+]] = host.result 1
// CHECK-NEXT:  host.copy %x to %[[R]]
// CHECK-NEXT:  host.launch @bump() -> (%[[R]])
// CHECK-NEXT:  host.copy %[[R]] to %[[S]]
func.func @borrowed(%x: tensor<16xf32>) -> (tensor<16xf32>, tensor<16xf32>) {
  %a = kern.call @bump(%x) : tensor<16xf32>
  return %a, %a : tensor<16xf32>, tensor<16xf32>
}

// The update of a donated weight waits for its other reader, and so needs no copy.
// CHECK-LABEL: @delayed arena 0
// CHECK:       host.result 0 in %w
// CHECK:       host.launch @mix(%w)
// CHECK-NEXT:  host.launch @map(%w) -> (%w)
// CHECK-NEXT:  }
func.func @delayed(%w: tensor<16xf32> {ten.replaced_by = 0}) -> (tensor<16xf32>, tensor<16xf32>) {
  %new = kern.call @map(%w) : tensor<16xf32>
  %other = kern.call @mix(%w) : tensor<16xf32>
  return %new, %other : tensor<16xf32>, tensor<16xf32>
}

// A kernel such as a transpose cannot write where it reads.
// CHECK-LABEL: @hazard arena 64
// CHECK:       host.launch @mix(%w) -> (%[[T:\w+]])
// CHECK-NEXT:  host.copy %[[T]] to %w
func.func @hazard(%w: tensor<16xf32> {ten.replaced_by = 0}) -> tensor<16xf32> {
  %new = kern.call @mix(%w) : tensor<16xf32>
  return %new : tensor<16xf32>
}

// CHECK-LABEL: @swap arena 64
// CHECK:       host.copy %a to %[[T:\w+]]
// CHECK-NEXT:  host.copy %b to %a
// CHECK-NEXT:  host.copy %[[T]] to %b
func.func @swap(%a: tensor<16xf32> {ten.replaced_by = 0}, %b: tensor<16xf32> {ten.replaced_by = 1})
    -> (tensor<16xf32>, tensor<16xf32>) {
  return %b, %a : tensor<16xf32>, tensor<16xf32>
}

// An exchange starts as soon as it can and is awaited as late. Its source is not overwritten.
// CHECK-LABEL: @overlap
// CHECK:       host.launch @mix(%x) -> (%[[G:\w+]])
// CHECK:       host.send %[[G]] to %[[ALL:\w+]] among 2 scatter
// CHECK-NEXT:  %[[H:\w+]] = host.temporary
// CHECK-NEXT:  host.launch @map(%[[G]]) -> (%[[H]])
// CHECK:       host.wait %[[ALL]]
// CHECK-NEXT:  host.launch @map(%[[ALL]])
func.func @overlap(%x: tensor<16xf32>) -> (tensor<16xf32>, tensor<16xf32>) {
  %g = kern.call @mix(%x) : tensor<2x8xf32>
  %h = kern.call @map(%g) : tensor<16xf32>
  %i = kern.call @mix(%h) : tensor<16xf32>
  %all = ten.exchange %g among 2 scatter of "g" : tensor<2x8xf32>
  %sum = kern.call @map(%all) : tensor<16xf32>
  return %i, %sum : tensor<16xf32>, tensor<16xf32>
}

// A carry that its kernel may overwrite stays in the result's buffer. Slices are views.
// CHECK-LABEL: @carry_in_place arena 0
// CHECK:       host.copy %h to %[[R:\w+]]
// CHECK-NEXT:  host.loop %[[I:\w+]] to 3 {
// CHECK-NEXT:    host.launch @map(%[[R]]) -> (%[[R]])
// CHECK-NEXT:    %[[X:\w+]] = host.slice %xs at 128 step -64 of %[[I]]
// CHECK-NEXT:    %[[Y:\w+]] = host.slice %{{\w+}} at 128 step -64 of %[[I]]
// CHECK-NEXT:    host.launch @mix(%[[X]]) -> (%[[Y]])
// CHECK-NEXT:  }
func.func @carry_in_place(%h: tensor<16xf32>, %xs: tensor<3x16xf32>)
    -> (tensor<16xf32>, tensor<3x16xf32>) {
  %last, %ys = ten.scan 3 reverse carry(%c = %h) over(%x = %xs) {
    %next = kern.call @map(%c) : tensor<16xf32>
    %y = kern.call @mix(%x) : tensor<16xf32>
    ten.yield %next, %y
  } : tensor<16xf32>, tensor<3x16xf32>
  return %last, %ys : tensor<16xf32>, tensor<3x16xf32>
}

// Otherwise it has two buffers, and after an odd number of steps it is in the second.
// CHECK-LABEL: @double_buffered arena 128
// CHECK:       host.copy %h to %[[A:\w+]]
// CHECK:       %[[OLD:\w+]] = host.alternate %[[A]], %[[B:\w+]] on
// CHECK-NEXT:  %[[NEW:\w+]] = host.alternate %[[B]], %[[A]] on
// CHECK-NEXT:  host.launch @mix(%[[OLD]]) -> (%[[NEW]])
// CHECK-NEXT:  }
// CHECK-NEXT:  host.copy %[[B]] to
func.func @double_buffered(%h: tensor<16xf32>) -> tensor<16xf32> {
  %last = ten.scan 3 carry(%c = %h) {
    %next = kern.call @mix(%c) : tensor<16xf32>
    ten.yield %next
  } : tensor<16xf32>
  return %last : tensor<16xf32>
}

kern.kernel @both(%a: memref<48xf32>, %b: memref<48xf32>) -> (%c: memref<1xf32>) {}

// The states before and after each step are two views of one stack, in which the carry lives.
// CHECK-LABEL: @carry_in_stack arena 256
// CHECK:       %[[STACK:\w+]] = host.temporary at 0 : memref<64xf32>
// CHECK:       %[[OLD:\w+]] = host.slice %[[STACK]] at 0 step 64
// CHECK-NEXT:  %[[NEW:\w+]] = host.slice %[[STACK]] at 64 step 64
// CHECK-NEXT:  host.launch @mix(%[[OLD]]) -> (%[[NEW]])
// CHECK-NEXT:  }
// CHECK-NEXT:  %[[BEFORE:\w+]] = host.slice %[[STACK]] at 0 : memref<48xf32>
// CHECK-NEXT:  %[[AFTER:\w+]] = host.slice %[[STACK]] at 64 : memref<48xf32>
// CHECK-NEXT:  host.launch @both(%[[BEFORE]], %[[AFTER]])
func.func @carry_in_stack(%h: tensor<16xf32>) -> tensor<f32> {
  %last, %before, %after = ten.scan 3 carry(%c = %h) {
    %next = kern.call @mix(%c) : tensor<16xf32>
    ten.yield %next, %c, %next
  } : tensor<16xf32>, tensor<3x16xf32>, tensor<3x16xf32>
  %r = kern.call @both(%before, %after) : tensor<f32>
  return %r : tensor<f32>
}
