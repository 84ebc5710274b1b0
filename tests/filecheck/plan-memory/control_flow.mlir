// RUN: backlit-opt %s -p fuse,schedule,plan-memory | backlit-opt - | filecheck %s

// A donated argument that one branch passes through is neither copied nor moved.
// CHECK-LABEL: host.program @skips arena 0
// CHECK:       host.switch %p case {
// CHECK-NEXT:  } case {
// CHECK-NEXT:    host.launch @{{\w+}}(%x) -> (%x)
// CHECK-NEXT:  }
// CHECK-NEXT:  }
func.func @skips(%p: tensor<i1>, %x: tensor<64xf32> {ten.replaced_by = 0 : i64}) -> tensor<64xf32> {
  %y = ten.switch %p of(%x) case(%a) {
    ten.yield %a
  } case(%b) {
    %c = ten.neg %b : tensor<64xf32>
    ten.yield %c
  } : tensor<64xf32>
  func.return %y : tensor<64xf32>
}

// A carry that needs two buffers is copied once, from the one that the count of steps names.
// CHECK-LABEL: host.program @alternates
// CHECK:       host.while %i on %{{\w+}} max_steps 9 {
// CHECK-NOT:     host.copy
// CHECK:       } then %n {
// CHECK-NEXT:    %[[LAST:\w+]] = host.alternate %{{\w+}}, %{{\w+}} on %n
// CHECK-NEXT:    host.copy %[[LAST]] to
func.func @alternates(%p: tensor<i1>, %x: tensor<64xf32>) -> tensor<64xf32> {
  %done, %y = ten.while max_steps 9 carry(%go = %p, %v = %x) {
    %next = ten.reverse %v along [0] : tensor<64xf32>
    %again = ten.not %go : tensor<i1>
    ten.yield %again, %next
  } : tensor<i1>, tensor<64xf32>
  func.return %y : tensor<64xf32>
}
