// RUN: backlit-opt %s -p factor-outer-products | filecheck %s

// Each example's norm comes from its two factors, and the weighted sum is one product.
// CHECK-LABEL: @clipped
// CHECK-NOT:   8x20x30
// CHECK-DAG:   ten.contract "ab,ab->a" %x, %x
// CHECK-DAG:   ten.contract "ab,ab->a" %d, %d
// CHECK:       ten.rsqrt
// CHECK-NOT:   8x20x30
// CHECK:       ten.contract "ab,ac->bc"
// CHECK-NEXT:  func.return
func.func @clipped(%x: tensor<8x20xf32>, %d: tensor<8x30xf32>) -> tensor<20x30xf32> {
  %g = ten.contract "ti,tj->tij" %x, %d : tensor<8x20x30xf32>
  %squares = ten.mul %g, %g : tensor<8x20x30xf32>
  %norms = ten.reduce add %squares over [1, 2] : tensor<8xf32>
  %scale = ten.rsqrt %norms : tensor<8xf32>
  %scales = ten.broadcast %scale as [0] : tensor<8x20x30xf32>
  %scaled = ten.mul %g, %scales : tensor<8x20x30xf32>
  %sum = ten.reduce add %scaled over [0] : tensor<20x30xf32>
  func.return %sum : tensor<20x30xf32>
}

// Where another user needs the products anyway, nothing changes.
// CHECK-LABEL: @needed
// CHECK-NEXT:  ten.contract "ti,tj->tij"
// CHECK-NEXT:  ten.reduce add
func.func @needed(%x: tensor<8x20xf32>, %d: tensor<8x30xf32>) -> (tensor<20x30xf32>, tensor<8xf32>) {
  %g = ten.contract "ti,tj->tij" %x, %d : tensor<8x20x30xf32>
  %sum = ten.reduce add %g over [0] : tensor<20x30xf32>
  %top = ten.reduce max %g over [1, 2] : tensor<8xf32>
  func.return %sum, %top : tensor<20x30xf32>, tensor<8xf32>
}

// A tied embedding has a product and a scatter. Between them, the one-hot factor is a gather.
// CHECK-LABEL: @tied
// CHECK-NOT:   8x90x30
// CHECK:       ten.gather %d[%{{\w+}}] axes [2] batch [0]
// CHECK-NOT:   8x90x30
// CHECK:       %[[P:\w+]] = ten.contract {{.*}} -> tensor<90x30xf32>
// CHECK-NEXT:  ten.scatter add %u into %[[P]][%i] axes [0] wrap
func.func @tied(%d: tensor<8x3x90xf32>, %x: tensor<8x3x30xf32>, %u: tensor<8x3x30xf32>,
                %i: tensor<8x3xi32>) -> (tensor<8xf32>, tensor<90x30xf32>) {
  %head = ten.contract "tsv,tsj->tvj" %d, %x : tensor<8x90x30xf32>
  %g = ten.scatter add %u into %head[%i] axes [1] batch [0] wrap : tensor<8x90x30xf32>
  %squares = ten.mul %g, %g : tensor<8x90x30xf32>
  %norms = ten.reduce add %squares over [1, 2] : tensor<8xf32>
  %sum = ten.reduce add %g over [0] : tensor<90x30xf32>
  func.return %norms, %sum : tensor<8xf32>, tensor<90x30xf32>
}
