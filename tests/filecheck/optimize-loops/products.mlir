// RUN: backlit-opt %s -p optimize-loops | filecheck %s

// The product of the inputs comes before the loop, and that of the outputs after it.
// CHECK-LABEL: @before_and_after
// CHECK-NEXT: %[[XW:\w+]] = ten.contract "tbi,ih->tbh" %xs, %w
// CHECK-NEXT: %{{\w+}}, %[[HS:\w+]] = ten.scan 9 carry({{.*}}) over(%{{\w+}} = %[[XW]])
// CHECK-NEXT:   ten.add
// CHECK-NEXT:   ten.tanh
// CHECK-NEXT:   ten.yield
// CHECK:      ten.contract "tbh,ih->tbi" %[[HS]], %w
func.func @before_and_after(%h0: tensor<2x5xf32>, %xs: tensor<9x2x3xf32>, %w: tensor<3x5xf32>) -> tensor<9x2x3xf32> {
  %last, %ys = ten.scan 9 carry(%h = %h0) over(%x = %xs) with(%v = %w) {
    %a = ten.contract "bi,ih->bh" %x, %v : tensor<2x5xf32>
    %b = ten.add %a, %h : tensor<2x5xf32>
    %next = ten.tanh %b : tensor<2x5xf32>
    %y = ten.contract "bh,ih->bi" %next, %v : tensor<2x3xf32>
    ten.yield %next, %y
  } : tensor<2x5xf32>, tensor<9x2x3xf32>
  return %ys : tensor<9x2x3xf32>
}

// A sum of products over the steps is one product, and its carry goes.
// CHECK-LABEL: @weight_gradient
// CHECK-NEXT: %{{\w+}}, %[[DS:\w+]] = ten.scan 9 reverse carry(%{{\w+}} = %d0) {
// CHECK:      %[[SUM:\w+]] = ten.contract "tbi,tbh->ih" %xs, %[[DS]]
// CHECK-NEXT: ten.add %dw0, %[[SUM]]
func.func @weight_gradient(%d0: tensor<2x5xf32>, %dw0: tensor<3x5xf32>, %xs: tensor<9x2x3xf32>) -> tensor<3x5xf32> {
  %last, %dw = ten.scan 9 reverse carry(%d = %d0, %sum = %dw0) over(%x = %xs) {
    %next = ten.sin %d : tensor<2x5xf32>
    %term = ten.contract "bi,bh->ih" %x, %next : tensor<3x5xf32>
    %more = ten.add %sum, %term : tensor<3x5xf32>
    ten.yield %next, %more
  } : tensor<2x5xf32>, tensor<3x5xf32>
  return %dw : tensor<3x5xf32>
}

// Two products of one value become one, with matrices that are prepared and joined once.
// CHECK-LABEL: @siblings
// CHECK-NEXT: %[[E:\w+]] = ten.exp %v
// CHECK-NEXT: %[[UV:\w+]] = ten.concat %u, %[[E]] along 1
// CHECK-NEXT: ten.scan 9 carry({{.*}}) with(%{{\w+}} = %[[UV]])
// CHECK-NEXT:   ten.contract {{.*}} -> tensor<2x10xf32>
// CHECK-NOT:    ten.contract
func.func @siblings(%h0: tensor<2x5xf32>, %u: tensor<5x5xf32>, %v: tensor<5x5xf32>) -> tensor<2x5xf32> {
  %last = ten.scan 9 carry(%h = %h0) with(%p = %u, %q = %v) {
    %a = ten.contract "bi,ih->bh" %h, %p : tensor<2x5xf32>
    %e = ten.exp %q : tensor<5x5xf32>
    %b = ten.contract "bi,ih->bh" %h, %e : tensor<2x5xf32>
    %next = ten.mul %a, %b : tensor<2x5xf32>
    ten.yield %next
  } : tensor<2x5xf32>
  return %last : tensor<2x5xf32>
}

// A carry and an output that nothing reads go, and so does an output that copies a sequence.
// CHECK-LABEL: @unneeded
// CHECK-NEXT: %[[LAST:\w+]] = ten.scan 9 carry(%{{\w+}} = %h0) {
// CHECK:      return %[[LAST]], %xs
func.func @unneeded(%h0: tensor<5xf32>, %xs: tensor<9x5xf32>) -> (tensor<5xf32>, tensor<9x5xf32>) {
  %last, %unread, %hs, %copy = ten.scan 9 carry(%h = %h0, %other = %h0) over(%x = %xs) {
    %next = ten.sin %h : tensor<5xf32>
    %product = ten.mul %other, %x : tensor<5xf32>
    ten.yield %next, %product, %next, %x
  } : tensor<5xf32>, tensor<5xf32>, tensor<9x5xf32>, tensor<9x5xf32>
  return %last, %copy : tensor<5xf32>, tensor<9x5xf32>
}
