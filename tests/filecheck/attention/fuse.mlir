// RUN: backlit-opt %s -p autodiff,inline-score-reads,simplify,fuse --split-input-file | filecheck %s

// Heads are read in place from one projection, and the output is written with them joined.
// CHECK-LABEL: kern.kernel @attention_0
// CHECK-NEXT:  kern.nest (b0: 2, i: 5, j: 5, d: 3, e: 3)
// CHECK:       kern.index [] if 0 <= i - j < 5
// CHECK:       kern.load %in[18 * j + 3 * b0 + d + 6]
// CHECK:       kern.attention %{{.*}} (i: 5, j: 5, d: 3, e: 3) band [0, 5]
// CHECK:       kern.store %{{\w+}} into %out[6 * i + 3 * b0 + e]
// All three gradients go straight into that of the projection.
// CHECK-LABEL: kern.kernel @attention_grad
// CHECK-SAME:  -> (%out: memref<90xf32>) {
// CHECK-DAG:   into %out[18 * i + 3 * b0 + d]
// CHECK-DAG:   into %out[18 * j + 3 * b0 + d + 6]
// CHECK-DAG:   into %out[18 * j + 3 * b0 + e + 12]
// CHECK-LABEL: func.func @heads
// CHECK-COUNT-3: kern.call
// CHECK-NEXT:  func.return
func.func @heads(%qkv: tensor<5x6x3xf32>, %dy: tensor<5x2x3xf32>) -> (tensor<5x2x3xf32>, tensor<5x6x3xf32>) {
  %a = ten.slice %qkv from [0, 0, 0] to [5, 2, 3] step [1, 1, 1] : tensor<5x2x3xf32>
  %b = ten.slice %qkv from [0, 2, 0] to [5, 4, 3] step [1, 1, 1] : tensor<5x2x3xf32>
  %c = ten.slice %qkv from [0, 4, 0] to [5, 6, 3] step [1, 1, 1] : tensor<5x2x3xf32>
  %q = ten.permute %a by [1, 0, 2] : tensor<2x5x3xf32>
  %k = ten.permute %b by [1, 0, 2] : tensor<2x5x3xf32>
  %v = ten.permute %c by [1, 0, 2] : tensor<2x5x3xf32>
  %out:3 = ten.attention %q, %k, %v scale 0.5 causal : tensor<2x5x3xf32>, tensor<2x5xf32>, tensor<2x5xf32>
  %y = ten.permute %out#0 by [1, 0, 2] : tensor<5x2x3xf32>
  %dqkv = grad.of %y given %dy wrt %qkv : tensor<5x6x3xf32>
  func.return %y, %dqkv : tensor<5x2x3xf32>, tensor<5x6x3xf32>
}

// -----

// A costly bias that two layers share is computed inside each. Work on the output joins it.
// CHECK-LABEL: kern.kernel @attention_0
// CHECK:       ten.log
// CHECK-LABEL: kern.kernel @attention_1
// CHECK:       ten.log
// CHECK:       %[[Y:\w+]] = ten.tanh
// CHECK-NEXT:  kern.store %[[Y]]
// CHECK-LABEL: func.func @shared_bias
// CHECK-NEXT:  kern.call @attention_0{{.*}} : tensor<5x3xf32>{{$}}
// CHECK-NEXT:  kern.call @attention_1
// CHECK-NEXT:  func.return
func.func @shared_bias(%x: tensor<5x3xf32>) -> tensor<5x3xf32> {
  %i = ten.iota along 0 : tensor<5x5xf32>
  %j = ten.iota along 1 : tensor<5x5xf32>
  %sum = ten.add %i, %j : tensor<5x5xf32>
  %bias = ten.log %sum : tensor<5x5xf32>
  %a:3 = ten.attention %x, %x, %x scale 1.0 bias %bias : tensor<5x3xf32>, tensor<5xf32>, tensor<5xf32>
  %b:3 = ten.attention %a#0, %x, %x scale 1.0 bias %bias : tensor<5x3xf32>, tensor<5xf32>, tensor<5xf32>
  %y = ten.tanh %b#0 : tensor<5x3xf32>
  func.return %y : tensor<5x3xf32>
}

// -----

// A sliding window is a band, and needs no other kernel.
// CHECK:       kern.attention %{{.*}} band [-9, 10] flops
// CHECK-LABEL: func.func @window
// CHECK-NEXT:  kern.call @attention_0
func.func @window(%x: tensor<512x4xf32>) -> tensor<512x4xf32> {
  %y:3 = ten.attention %x, %x, %x scale 1.0 score(%s) at(%i, %j) {
    %gap = ten.sub %i, %j : tensor<i64>
    %distance = ten.abs %gap : tensor<i64>
    %width = ten.constant 10 : tensor<i64>
    %seen = ten.lt %distance, %width : tensor<i1>
    %fill = ten.constant -inf : tensor<f32>
    %score = ten.select %seen, %s, %fill : tensor<f32>
    ten.yield %score
  } : tensor<512x4xf32>, tensor<512xf32>, tensor<512xf32>
  func.return %y#0 : tensor<512x4xf32>
}

// -----

// Padding is read from data, so a kernel first stores one number for each tile of keys.
// CHECK:       kern.reduce max %{{\w+}} over ({{\w+}}: 32)
// CHECK:       kern.load %{{\w+}}[j floordiv 32]
// CHECK:       kern.attention %{{.*}} blocks %{{\w+}} of 32
// CHECK-LABEL: func.func @padding
// CHECK-NEXT:  kern.call {{.*}}(%valid) : tensor<16xf32>
// CHECK-NEXT:  kern.call @attention_1
func.func @padding(%x: tensor<512x4xf32>, %valid: tensor<512xi1>) -> tensor<512x4xf32> {
  %y:3 = ten.attention %x, %x, %x scale 1.0 score(%s) at(%i, %j) with(%m = %valid) {
    %seen = ten.gather %m[%j] axes [0] wrap : tensor<i1>
    %fill = ten.constant -inf : tensor<f32>
    %score = ten.select %seen, %s, %fill : tensor<f32>
    ten.yield %score
  } : tensor<512x4xf32>, tensor<512xf32>, tensor<512xf32>
  func.return %y#0 : tensor<512x4xf32>
}
