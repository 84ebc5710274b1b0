// RUN: backlit-opt %s -p autodiff | filecheck %s
// RUN: backlit-opt %s -p autodiff,simplify | filecheck %s --check-prefix=KEPT

// The inside of a checkpoint is computed again, behind a barrier that `simplify` respects.
// CHECK-LABEL: @checkpoint
// CHECK-NEXT: ten.exp %x
// CHECK-NEXT: %[[X:\w+]], %{{\w+}} = ten.barrier %x, %dy
// CHECK-NEXT: %[[E:\w+]] = ten.exp %[[X]]
// CHECK-NEXT: ten.chain %dy, %[[E]]
// KEPT-LABEL: @checkpoint
// KEPT-COUNT-2: ten.exp
func.func @checkpoint(%x: tensor<3xf32>, %dy: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %y = grad.checkpoint (%a = %x) {
    %e = ten.exp %a : tensor<3xf32>
    ten.yield %e
  } : tensor<3xf32>
  %dx = grad.of %y given %dy wrt %x : tensor<3xf32>
  return %y, %dx : tensor<3xf32>, tensor<3xf32>
}

// A request in a callee is expanded first, while its two arguments are still distinct.
// CHECK-LABEL: @same_argument_twice
// CHECK-NEXT: %[[ONE:\w+]] = ten.constant 1.0
// CHECK-NEXT: return %x, %[[ONE]]
func.func @same_argument_twice(%x: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %first = func.call @by_first(%x, %x) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %second = grad.of %first wrt %x : tensor<f32>
  return %first, %second : tensor<f32>, tensor<f32>
}

func.func private @by_first(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %p = ten.mul %a, %b : tensor<f32>
  %da = grad.of %p wrt %a : tensor<f32>
  return %da : tensor<f32>
}

// A rule reads each call's attribute, or else its own default. It gets zeros for an unused result,
// and gives no gradient for the first argument.
// CHECK-LABEL: @rule
// CHECK:      %[[ZERO:\w+]] = ten.constant 0.0
// CHECK-NEXT: %[[TWO:\w+]] = ten.constant 2.0
// CHECK-NEXT: %[[SUM:\w+]] = ten.add %dy, %[[ZERO]]
// CHECK-NEXT: ten.min %[[SUM]], %[[TWO]]
// CHECK:      %[[HALF:\w+]] = ten.constant 0.5
// CHECK:      %[[DX:\w+]] = ten.min %{{\w+}}, %[[HALF]]
// CHECK-NEXT: %[[DW:\w+]] = ten.constant 0.0
// CHECK-NEXT: return %[[DW]], %[[DX]]
func.func @rule(%w: tensor<3xf32>, %x: tensor<3xf32>, %dy: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %a, %b = func.call @pair(%w, %x) {limit = 0.5} : (tensor<3xf32>, tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  %y, %z = func.call @pair(%w, %a) : (tensor<3xf32>, tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  %dw, %dx = grad.of %y given %dy wrt %w, %x : tensor<3xf32>, tensor<3xf32>
  return %dw, %dx : tensor<3xf32>, tensor<3xf32>
}

grad.rule @pair by @clipped wrt [1] {limit = 2}

func.func private @pair(%w: tensor<3xf32>, %x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  return %x, %x : tensor<3xf32>, tensor<3xf32>
}

func.func private @clipped(%w: tensor<3xf32>, %x: tensor<3xf32>, %y: tensor<3xf32>, %z: tensor<3xf32>,
                           %dy: tensor<3xf32>, %dz: tensor<3xf32>) -> tensor<3xf32> {
  %limit = grad.attribute "limit" : tensor<3xf32>
  %sum = ten.add %dy, %dz : tensor<3xf32>
  %dx = ten.min %sum, %limit : tensor<3xf32>
  return %dx : tensor<3xf32>
}

// The gradient of a loop is a reverse loop. The carry is stacked for it; the weight is not.
// CHECK-LABEL: @loop
// CHECK-NEXT: %{{\w+}}, %[[STACK:\w+]] = ten.scan 9 carry(%[[C:\w+]] = %h)
// CHECK:      ten.yield %{{\w+}}, %[[C]]
// CHECK:      ten.scan 9 reverse carry(%{{\w+}} = %dy, {{.*}}) over(%{{\w+}} = %[[STACK]]) with(%{{\w+}} = %w)
func.func @loop(%h: tensor<3xf32>, %w: tensor<3xf32>, %dy: tensor<3xf32>) -> tensor<3xf32> {
  %y = ten.scan 9 carry(%c = %h) with(%v = %w) {
    %e = ten.exp %v : tensor<3xf32>
    %next = ten.mul %c, %e : tensor<3xf32>
    ten.yield %next
  } : tensor<3xf32>
  %dw = grad.of %y given %dy wrt %w : tensor<3xf32>
  return %dw : tensor<3xf32>
}
