// RUN: backlit-opt %s -p 'autodiff,remat{budget="128KiB"}' | filecheck %s

// 400 steps of 1 KiB do not fit. One carry in 20 is kept, and each chunk runs again from it.
// CHECK:      %{{\w+}}, %[[KEPT:\w+]] = ten.scan 20 carry
// CHECK-NEXT:   ten.scan 20 carry
// CHECK:      } : tensor<256xf32>, tensor<20x256xf32>
// CHECK:      ten.scan 20 reverse carry({{.*}}) over(%[[START:\w+]] = %[[KEPT]])
// CHECK-NEXT:   ten.scan 20 carry(%{{\w+}} = %[[START]])
// CHECK:        } {ten.recomputed}
// CHECK-NEXT:   ten.scan 20 reverse
func.func @main(%x: tensor<256xf32>, %dy: tensor<256xf32>) -> tensor<256xf32> {
  %y = ten.scan 400 carry(%c = %x) {
    %next = ten.sin %c : tensor<256xf32>
    ten.yield %next
  } : tensor<256xf32>
  %dx = grad.of %y given %dy wrt %x : tensor<256xf32>
  return %dx : tensor<256xf32>
}
