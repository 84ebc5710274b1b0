// RUN: backlit-opt %s -p bucket-exchanges | filecheck %s --check-prefixes=CHECK,ONE
// RUN: backlit-opt %s -p 'bucket-exchanges{ranks=2 elements=8}' | filecheck %s --check-prefixes=CHECK,TWO
// RUN: backlit-opt %s -p 'bucket-exchanges{ranks=3}' | filecheck %s --check-prefixes=CHECK,THREE

// The first two tensors fill a bucket, which leaves before the third is computed.
// CHECK-LABEL: @buckets
// ONE-NOT:     ten.all_reduce
// ONE:         func.return %a, %b, %c
// TWO:         %[[SENT:\w+]] = ten.concat {{.*}} -> tensor<11xf16>
// TWO-NEXT:    ten.exchange %[[SENT]] among 2 of "the mean of f32[2, 3], f32[5] as f16"
// TWO-NEXT:    %c = ten.exp
// TWO:         ten.exchange %{{\w+}} among 2 of "the mean of f32[5] as f16"
// TWO:         ten.add {{.*}} : tensor<6xf32>
// TWO:         ten.div {{.*}} : tensor<6xf32>
func.func @buckets(%x: tensor<2x3xf32>, %y: tensor<5xf32>)
    -> (tensor<2x3xf32>, tensor<5xf32>, tensor<5xf32>) {
  %a = ten.exp %x : tensor<2x3xf32>
  %b = ten.exp %y : tensor<5xf32>
  %c = ten.exp %b : tensor<5xf32>
  %0 = ten.all_reduce mean %c wire f16 : tensor<5xf32>
  %1 = ten.all_reduce mean %b wire f16 : tensor<5xf32>
  %2 = ten.all_reduce mean %a wire f16 : tensor<2x3xf32>
  return %2, %1, %0 : tensor<2x3xf32>, tensor<5xf32>, tensor<5xf32>
}

// Of a large tensor, each of three ranks sums a third, in f32.
// CHECK-LABEL: @in_parts
// THREE:       ten.exchange %{{\w+}} among 3 scatter {{.*}} -> tensor<3x3334xbf16>
// THREE-COUNT-2: ten.add {{.*}} : tensor<3334xf32>
// THREE:       ten.exchange %{{\w+}} among 3 of {{.*}} : tensor<3334xbf16> -> tensor<3x3334xbf16>
func.func @in_parts(%x: tensor<10000xbf16>) -> tensor<10000xbf16> {
  %0 = ten.all_reduce sum %x : tensor<10000xbf16>
  return %0 : tensor<10000xbf16>
}

// One that depends on another cannot share its bucket.
// CHECK-LABEL: @dependent
// THREE:       ten.exchange %x among 3 of "the max of f32[2]"
// THREE:       ten.exchange %{{\w+}} among 3 of "the max of f32[2]"
func.func @dependent(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = ten.all_reduce max %x : tensor<2xf32>
  %1 = ten.all_reduce max %0 : tensor<2xf32>
  return %1 : tensor<2xf32>
}
