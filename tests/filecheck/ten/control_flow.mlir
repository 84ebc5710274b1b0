// RUN: backlit-opt %s --split-input-file --verify-diagnostics | filecheck %s

// A switch and a while print as they are written.
// CHECK:      %done, %last = ten.while max_steps 5 carry(%go = %p, %v = %x) with(%k = %p) {
// CHECK-NEXT:   %y = ten.switch %k of(%v) case(%a) {
// CHECK:        } case(%b) {
// CHECK:      } : tensor<i1>, tensor<3xf32>
func.func @nested(%p: tensor<i1>, %x: tensor<3xf32>) -> tensor<3xf32> {
  %done, %last = ten.while max_steps 5 carry(%go = %p, %v = %x) with(%k = %p) {
    %y = ten.switch %k of(%v) case(%a) {
      ten.yield %a
    } case(%b) {
      %c = ten.neg %b : tensor<3xf32>
      ten.yield %c
    } : tensor<3xf32>
    ten.yield %k, %y
  } : tensor<i1>, tensor<3xf32>
  func.return %last : tensor<3xf32>
}

// -----

func.func @index(%x: tensor<3xf32>) {
  // expected-error @below {{the index is tensor<3xf32>, not one i1 or i32}}
  ten.switch %x of() case() {
    ten.yield
  }
  func.return
}

// -----

func.func @results(%p: tensor<i1>, %x: tensor<3xf32>) {
  // expected-error @below {{branch 1 yields (tensor<i1>), not (tensor<3xf32>)}}
  %y = ten.switch %p of(%p, %x) case(%a, %b) {
    ten.yield %b
  } case(%c, %d) {
    ten.yield %c
  } : tensor<3xf32>
  func.return
}

// -----

func.func @condition(%x: tensor<3xf32>) {
  // expected-error @below {{the first carry is tensor<3xf32>, not one i1}}
  %y = ten.while carry(%v = %x) {
    ten.yield %v
  } : tensor<3xf32>
  func.return
}

// -----

func.func @unbounded_stack(%p: tensor<i1>) {
  // expected-error @below {{outputs need max_steps}}
  %done, %all = ten.while carry(%go = %p) {
    ten.yield %go, %go
  } : tensor<i1>, tensor<0xi1>
  func.return
}
