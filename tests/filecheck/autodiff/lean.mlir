// RUN: backlit-opt %s -p autodiff | filecheck %s

// Only the gradient asked for is built. It needs no transposed copy, and no forward result.
// CHECK-LABEL: @matmul
// CHECK-NEXT: %[[DW:\w+]] = ten.contract "mk,mn->kn" %x, %dy
// CHECK-NEXT: return %[[DW]]
func.func @matmul(%x: tensor<2x3xf32>, %w: tensor<3x5xf32>, %dy: tensor<2x5xf32>) -> tensor<3x5xf32> {
  %y = ten.contract "mk,kn->mn" %x, %w : tensor<2x5xf32>
  %dw = grad.of %y given %dy wrt %w : tensor<3x5xf32>
  return %dw : tensor<3x5xf32>
}

// The seed of 1 multiplies nothing, and nothing flows through a stop.
// CHECK-LABEL: @seed_and_stop
// CHECK-NEXT: %e = ten.exp %x
// CHECK-NEXT: return %e
func.func @seed_and_stop(%x: tensor<3xf32>) -> tensor<3xf32> {
  %e = ten.exp %x : tensor<3xf32>
  %t = ten.tanh %x : tensor<3xf32>
  %s = grad.stop %t : tensor<3xf32>
  %y = ten.add %e, %s : tensor<3xf32>
  %l = ten.reduce add %y over [0] : tensor<f32>
  %dx = grad.of %l wrt %x : tensor<3xf32>
  return %dx : tensor<3xf32>
}

// Only the axes that the broadcast repeats along are summed.
// CHECK-LABEL: @broadcast
// CHECK-NEXT: %[[SUM:\w+]] = ten.reduce add %dy over [2]
// CHECK-NEXT: ten.reshape %[[SUM]]
func.func @broadcast(%x: tensor<3x1xf32>, %dy: tensor<1x3x5xf32>) -> tensor<3x1xf32> {
  %y = ten.broadcast %x as [1, 2] : tensor<1x3x5xf32>
  %dx = grad.of %y given %dy wrt %x : tensor<3x1xf32>
  return %dx : tensor<3x1xf32>
}

// The gradients of slices are joined, not padded and added.
// CHECK-LABEL: @slices
// CHECK-NEXT: %[[GAP:\w+]] = ten.constant 0.0 : tensor<1xf32>
// CHECK-NEXT: ten.concat %da, %[[GAP]], %db along 0
func.func @slices(%x: tensor<6xf32>, %da: tensor<2xf32>, %db: tensor<3xf32>) -> tensor<6xf32> {
  %a = ten.slice %x from [0] to [2] step [1] : tensor<2xf32>
  %b = ten.slice %x from [3] to [6] step [1] : tensor<3xf32>
  %dx = grad.of %a, %b given %da, %db wrt %x : tensor<6xf32>
  return %dx : tensor<6xf32>
}

// A gather's gradient lands in the other gradients of its operand, not in zeros.
// CHECK-LABEL: @tied
// CHECK-NEXT: ten.scatter add %dy into %dense[%i]
// CHECK-NEXT: return
func.func @tied(%x: tensor<5xf32>, %i: tensor<2xi32>, %dy: tensor<2xf32>, %dense: tensor<5xf32>) -> tensor<5xf32> {
  %y = ten.gather %x[%i] axes [0] wrap : tensor<2xf32>
  %dx = grad.of %y, %x given %dy, %dense wrt %x : tensor<5xf32>
  return %dx : tensor<5xf32>
}

// The input's gradient sums over the window's 3 taps, not over the 100 outputs. An infinite
// weight does not meet the zeros beyond the edges of dy.
// CHECK-LABEL: @window
// CHECK-NEXT: ten.compute (j0: 102) add (k: 3) (%{{\w+}} = %dy[j0 - k] if 0 <= j0 - k < 100, %{{\w+}} = %w[k])
// CHECK-NEXT: ten.chain
func.func @window(%x: tensor<102xf32>, %w: tensor<3xf32>, %dy: tensor<100xf32>) -> tensor<102xf32> {
  %y = ten.compute (i: 100) add (k: 3) (%a = %x[i + k], %b = %w[k]) {
    %p = ten.mul %a, %b : tensor<f32>
    ten.yield %p
  } : tensor<100xf32>
  %dx = grad.of %y given %dy wrt %x : tensor<102xf32>
  return %dx : tensor<102xf32>
}
