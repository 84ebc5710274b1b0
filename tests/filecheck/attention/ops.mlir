// RUN: %roundtrip

// CHECK-LABEL: @forward
// CHECK-NEXT:  ten.attention %q, %k, %v scale 0.125 : tensor<2x3x7xbf16>, tensor<2x3xf32>, tensor<2x3xf32>
// Operands of the scores' shape are read as a region.
// CHECK-NEXT:  ten.attention %q, %k, %v scale -1.0e-09 causal zeroing score(%[[S:\w+]]) at(%b0, %i, %j) with(%[[A:\w+]] = %s, %[[M:\w+]] = %m) {
// CHECK-NEXT:  %[[BIAS:\w+]] = ten.gather %[[A]][%b0, %i, %j]
// CHECK-NEXT:  %[[SEEN:\w+]] = ten.gather %[[M]][%b0, %i, %j]
// CHECK-NEXT:  %[[FILL:\w+]] = ten.gather %[[A]]
// CHECK-NEXT:  %[[FACTOR:\w+]] = ten.gather %[[A]]
// CHECK-NEXT:  %[[SUM:\w+]] = ten.add %[[S]], %[[BIAS]]
// CHECK-NEXT:  %[[SCORE:\w+]] = ten.select %[[SEEN]], %[[SUM]], %[[FILL]]
// CHECK-NEXT:  ten.yield %[[SCORE]], %[[FACTOR]]
func.func @forward(%q: tensor<2x3x4xbf16>, %k: tensor<2x5x4xbf16>, %v: tensor<2x5x7xbf16>, %s: tensor<2x3x5xf32>, %m: tensor<2x3x5xi1>) {
  %a:3 = ten.attention %q, %k, %v scale 0.125 : tensor<2x3x7xbf16>, tensor<2x3xf32>, tensor<2x3xf32>
  %b:3 = ten.attention %q, %k, %v scale -1.0e-9 bias %s mask %m fill %s dropout %s causal zeroing : tensor<2x3x7xbf16>, tensor<2x3xf32>, tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @backward
// CHECK-NEXT:  ten.attention_grad %q, %k, %v, %dout, %row, %row, %row scale 2.0 tf32 score(%s, %ds) at(%i, %j)
// CHECK:       %[[SCORE:\w+]] = ten.select %[[SEEN:\w+]], %s,
// CHECK:       %[[DS:\w+]] = ten.select %[[SEEN]], %ds,
// CHECK-NEXT:  ten.yield %[[SCORE]], %[[DS]]
// CHECK-NEXT:  } : tensor<3x4xf32>, tensor<5x4xf32>, tensor<5x7xf32>
func.func @backward(%q: tensor<3x4xf32>, %k: tensor<5x4xf32>, %v: tensor<5x7xf32>, %dout: tensor<3x7xf32>, %row: tensor<3xf32>, %m: tensor<3x5xi1>) {
  %d:3 = ten.attention_grad %q, %k, %v, %dout, %row, %row, %row scale 2 mask %m tf32 : tensor<3x4xf32>, tensor<5x4xf32>, tensor<5x7xf32>
  func.return
}

// CHECK-LABEL: @region
// CHECK-NEXT:  ten.attention %q, %q, %q scale 1.0 score(%s) at(%i, %j) with(%c = %cap) {
// CHECK-NEXT:  %score = ten.min %s, %c
// CHECK-NEXT:  ten.yield %score
func.func @region(%q: tensor<3x4xf32>, %cap: tensor<f32>) {
  %y:3 = ten.attention %q, %q, %q scale 1.0 score(%s) at(%i, %j) with(%c = %cap) {
    %score = ten.min %s, %c : tensor<f32>
    ten.yield %score
  } : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
  func.return
}
