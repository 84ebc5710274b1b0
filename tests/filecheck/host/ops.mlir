// RUN: %roundtrip

kern.kernel @step(%a: memref<8xf32>, %b: memref<8xf32>) -> (%c: memref<8xf32>) {}

// CHECK-LABEL: host.program @main arena 192 {
// CHECK-NEXT:    %xs = host.argument 0 : memref<5x8xf32>
// CHECK-NEXT:    %h = host.argument 1 : memref<8xf32>
// CHECK-NEXT:    %next = host.result 0 in %h : memref<8xf32>
// CHECK-NEXT:    %all = host.result 1 : memref<2x8xf32>
// CHECK-NEXT:    %ones = host.constant 1.0 : memref<8xf32>
// CHECK-NEXT:    %a = host.temporary at 0 : memref<8xf32>
// CHECK-NEXT:    %b = host.temporary at 128 : memref<8xf32>
// CHECK-NEXT:    %last = host.slice %xs at 128 : memref<8xf32>
// CHECK-NEXT:    host.copy %ones to %a
// CHECK-NEXT:    host.loop %i to 5 {
// CHECK-NEXT:      %x = host.slice %xs at 128 step -32 of %i : memref<8xf32>
// CHECK-NEXT:      %old = host.alternate %a, %b on %i : memref<8xf32>
// CHECK-NEXT:      %new = host.alternate %b, %a on %i : memref<8xf32>
// CHECK-NEXT:      host.launch @step(%x, %old) -> (%new)
// CHECK-NEXT:    }
// CHECK-NEXT:    host.send %b to %all among 2 of "f32[8]"
// CHECK-NEXT:    host.send %last to %next among 2 scatter of "halves"
// CHECK-NEXT:    host.wait %all
host.program @main arena 192 {
  %xs = host.argument 0 : memref<5x8xf32>
  %h = host.argument 1 : memref<8xf32>
  %next = host.result 0 in %h : memref<8xf32>
  %all = host.result 1 : memref<2x8xf32>
  %ones = host.constant 1.0 : memref<8xf32>
  %a = host.temporary at 0 : memref<8xf32>
  %b = host.temporary at 128 : memref<8xf32>
  %last = host.slice %xs at 128 : memref<8xf32>
  host.copy %ones to %a
  host.loop %i to 5 {
    %x = host.slice %xs at 128 step -32 of %i : memref<8xf32>
    %old = host.alternate %a, %b on %i : memref<8xf32>
    %new = host.alternate %b, %a on %i : memref<8xf32>
    host.launch @step(%x, %old) -> (%new)
  }
  host.send %b to %all among 2 of "f32[8]"
  host.send %last to %next among 2 scatter of "halves"
  host.wait %all
  host.wait %next
}

// CHECK-LABEL: @collectives
// CHECK-NEXT:    ten.all_reduce mean %x wire bf16 : tensor<2x8xf32> -> tensor<2x8xf32>
// CHECK-NEXT:    ten.all_reduce first %x : tensor<2x8xf32> -> tensor<2x8xf32>
// CHECK-NEXT:    ten.exchange %x among 3 of "x" : tensor<2x8xf32> -> tensor<3x2x8xf32>
// CHECK-NEXT:    ten.exchange %x among 2 scatter of "x" : tensor<2x8xf32> -> tensor<2x8xf32>
func.func @collectives(%x: tensor<2x8xf32>) {
  %0 = ten.all_reduce mean %x wire bf16 : tensor<2x8xf32>
  %1 = ten.all_reduce first %x : tensor<2x8xf32>
  %2 = ten.exchange %x among 3 of "x" : tensor<3x2x8xf32>
  %3 = ten.exchange %x among 2 scatter of "x" : tensor<2x8xf32>
  return
}
