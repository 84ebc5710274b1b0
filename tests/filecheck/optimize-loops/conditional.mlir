// RUN: backlit-opt %s -p optimize-loops | filecheck %s

// The exponential leaves the loop. The gather may fail, and the loop may not run, so it stays.
// A carry that nothing reads goes.
// CHECK-LABEL: @hoists
// CHECK:       %[[E:\w+]] = ten.exp %w
// CHECK-NEXT:  ten.while carry(%go = %p, %v = %x) with({{.*}} = %[[E]])
// CHECK-NEXT:    ten.gather
func.func @hoists(%p: tensor<i1>, %x: tensor<f32>, %w: tensor<3xf32>, %i: tensor<i32>) -> tensor<f32> {
  %done, %last, %unread = ten.while carry(%go = %p, %v = %x, %u = %x) with(%table = %w, %at = %i) {
    %e = ten.exp %table : tensor<3xf32>
    %picked = ten.gather %e[%at] axes [0] strict : tensor<f32>
    %next = ten.sub %v, %picked : tensor<f32>
    %again = ten.gt %next, %picked : tensor<i1>
    %other = ten.neg %u : tensor<f32>
    ten.yield %again, %next, %other
  } : tensor<i1>, tensor<f32>, tensor<f32>
  func.return %last : tensor<f32>
}

// An index that is known leaves only its branch, and is clamped.
// CHECK-LABEL: @known
// CHECK-NEXT:  ten.sin %x
// CHECK-NEXT:  return
func.func @known(%x: tensor<3xf32>) -> tensor<3xf32> {
  %seven = ten.constant 7 : tensor<i32>
  %y = ten.switch %seven of(%x) case(%a) {
    ten.yield %a
  } case(%b) {
    %c = ten.sin %b : tensor<3xf32>
    ten.yield %c
  } : tensor<3xf32>
  func.return %y : tensor<3xf32>
}
