// RUN: backlit-opt %s -p recover-attention | filecheck %s

func.func private @softmax(%s: tensor<3x5xf32>) -> tensor<3x5xf32> {
  %stopped = grad.stop %s : tensor<3x5xf32>
  %max = ten.reduce max %stopped over [1] : tensor<3xf32>
  %shift = ten.broadcast %max as [0] : tensor<3x5xf32>
  %shifted = ten.sub %s, %shift : tensor<3x5xf32>
  %exps = ten.exp %shifted : tensor<3x5xf32>
  %sum = ten.reduce add %exps over [1] : tensor<3xf32>
  %total = ten.broadcast %sum as [0] : tensor<3x5xf32>
  %p = ten.div %exps, %total : tensor<3x5xf32>
  func.return %p : tensor<3x5xf32>
}

// A division becomes the scale, and a lower triangle the causal flag. The keys come transposed.
// CHECK-LABEL: @causal
// CHECK-NEXT:  %[[K:\w+]] = ten.permute %kt by [1, 0]
// CHECK-NEXT:  %[[OUT:\w+]], %{{\w+}}, %{{\w+}} = ten.attention %q, %[[K]], %v scale 0.5 causal :
// CHECK-NEXT:  func.return %[[OUT]]
func.func @causal(%q: tensor<3x4xf32>, %kt: tensor<4x5xf32>, %v: tensor<5x7xf32>) -> tensor<3x7xf32> {
  %product = ten.contract "id,dj->ij" %q, %kt : tensor<3x5xf32>
  %two = ten.constant 2.0 : tensor<3x5xf32>
  %scaled = ten.div %product, %two : tensor<3x5xf32>
  %i = ten.iota along 0 : tensor<3x5xi32>
  %j = ten.iota along 1 : tensor<3x5xi32>
  %future = ten.gt %j, %i : tensor<3x5xi1>
  %fill = ten.constant -1.0e9 : tensor<3x5xf32>
  %s = ten.select %future, %fill, %scaled : tensor<3x5xf32>
  %p = func.call @softmax(%s) : (tensor<3x5xf32>) -> tensor<3x5xf32>
  %y = ten.contract "ij,je->ie" %p, %v : tensor<3x7xf32>
  func.return %y : tensor<3x7xf32>
}

// Other work on the scores is copied into the region, in its order. A mask keeps its fill.
// CHECK-LABEL: @masked
// CHECK-NEXT:  ten.attention %q, %k, %v scale 1.0 score(%[[S:\w+]]) at(%[[I:\w+]], %[[J:\w+]]) with(%[[M:\w+]] = %mask, %[[B:\w+]] = %bias)
// CHECK-NEXT:  %[[SEEN:\w+]] = ten.gather %[[M]][%[[I]], %[[J]]]
// CHECK-NEXT:  %[[FILL:\w+]] = ten.constant -1
// CHECK-NEXT:  %[[MASKED:\w+]] = ten.select %[[SEEN]], %[[S]], %[[FILL]]
// CHECK-NEXT:  %[[BIAS:\w+]] = ten.gather %[[B]][%[[I]], %[[J]]]
// CHECK-NEXT:  %[[SUM:\w+]] = ten.add %[[BIAS]], %[[MASKED]]
// CHECK-NEXT:  ten.yield %[[SUM]]
func.func @masked(%q: tensor<3x4xf32>, %k: tensor<5x4xf32>, %v: tensor<5x7xf32>, %mask: tensor<3x5xi1>, %bias: tensor<3x5xf32>) -> tensor<3x7xf32> {
  %product = ten.contract "id,jd->ij" %q, %k : tensor<3x5xf32>
  %fill = ten.constant -1.0e9 : tensor<3x5xf32>
  %seen = ten.select %mask, %product, %fill : tensor<3x5xf32>
  %s = ten.add %bias, %seen : tensor<3x5xf32>
  %p = func.call @softmax(%s) : (tensor<3x5xf32>) -> tensor<3x5xf32>
  %y = ten.contract "ij,je->ie" %p, %v : tensor<3x7xf32>
  func.return %y : tensor<3x7xf32>
}

// The scores must exist if their gradient is asked for.
// CHECK-LABEL: @wanted
// CHECK-NOT:   ten.attention
// CHECK:       func.call @softmax
func.func @wanted(%q: tensor<3x4xf32>, %k: tensor<5x4xf32>, %v: tensor<5x7xf32>) -> tensor<3x5xf32> {
  %s = ten.contract "id,jd->ij" %q, %k : tensor<3x5xf32>
  %p = func.call @softmax(%s) : (tensor<3x5xf32>) -> tensor<3x5xf32>
  %y = ten.contract "ij,je->ie" %p, %v : tensor<3x7xf32>
  %ds = grad.of %y given %y wrt %s : tensor<3x5xf32>
  func.return %ds : tensor<3x5xf32>
}
