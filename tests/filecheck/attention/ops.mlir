// RUN: %roundtrip

// CHECK-LABEL: @forward
// CHECK-NEXT:  ten.attention %q, %k, %v scale 0.125 : tensor<2x3x7xbf16>, tensor<2x3xf32>, tensor<2x3xf32>
// CHECK-NEXT:  ten.attention %q, %k, %v scale -1.0e-09 bias %s mask %m fill %s dropout %s causal zeroing :
func.func @forward(%q: tensor<2x3x4xbf16>, %k: tensor<2x5x4xbf16>, %v: tensor<2x5x7xbf16>, %s: tensor<2x3x5xf32>, %m: tensor<2x3x5xi1>) {
  %a:3 = ten.attention %q, %k, %v scale 0.125 : tensor<2x3x7xbf16>, tensor<2x3xf32>, tensor<2x3xf32>
  %b:3 = ten.attention %q, %k, %v scale -1.0e-9 bias %s mask %m fill %s dropout %s causal zeroing : tensor<2x3x7xbf16>, tensor<2x3xf32>, tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @backward
// CHECK-NEXT:  ten.attention_grad %q, %k, %v, %dout, %row, %row, %row scale 2.0 mask %m tf32 : tensor<3x4xf32>, tensor<5x4xf32>, tensor<5x7xf32>
func.func @backward(%q: tensor<3x4xf32>, %k: tensor<5x4xf32>, %v: tensor<5x7xf32>, %dout: tensor<3x7xf32>, %row: tensor<3xf32>, %m: tensor<3x5xi1>) {
  %d:3 = ten.attention_grad %q, %k, %v, %dout, %row, %row, %row scale 2 mask %m tf32 : tensor<3x4xf32>, tensor<5x4xf32>, tensor<5x7xf32>
  func.return
}
