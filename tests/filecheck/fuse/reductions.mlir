// RUN: backlit-opt %s -p 'fuse{explain=true}' --split-input-file | filecheck %s

// Dependent reductions along a row, and a sum of the columns beside them, read the input once.
// CHECK-LABEL: kern.kernel @max_sum
// CHECK-NEXT:  kern.nest (i: 64, j: 24)
// CHECK-NEXT:  %[[X:\w+]] = kern.load
// CHECK-NEXT:  kern.reduce max %[[X]] over (j: 24)
// CHECK:       kern.reduce add %{{\w+}} over (j: 24)
// CHECK:       %[[Y:\w+]] = ten.div
// CHECK:       kern.reduce add %[[Y]] over (i: 64)
// CHECK:       func.func
// CHECK-NEXT:  kern.call
// CHECK-NEXT:  func.return
func.func @main(%x: tensor<64x24xf32>) -> (tensor<64x24xf32>, tensor<24xf32>) {
  %m = ten.reduce max %x over [1] : tensor<64xf32>
  %ms = ten.broadcast %m as [0] : tensor<64x24xf32>
  %d = ten.sub %x, %ms : tensor<64x24xf32>
  %e = ten.exp %d : tensor<64x24xf32>
  %s = ten.reduce add %e over [1] : tensor<64xf32>
  %ss = ten.broadcast %s as [0] : tensor<64x24xf32>
  %y = ten.div %e, %ss : tensor<64x24xf32>
  %c = ten.reduce add %y over [0] : tensor<24xf32>
  func.return %y, %c : tensor<64x24xf32>, tensor<24xf32>
}

// -----

// Several aggregates of one input share its load.
// CHECK-LABEL: kern.kernel @sum_min
// CHECK-NEXT:  kern.nest (i: 35)
// CHECK-NEXT:  %[[X:\w+]] = kern.load
// CHECK-NEXT:  kern.reduce add %[[X]]
// CHECK-NEXT:  kern.store
// CHECK-NEXT:  kern.reduce min %[[X]]
func.func @main(%x: tensor<5x7xf32>) -> (tensor<f32>, tensor<f32>) {
  %s = ten.reduce add %x over [0, 1] : tensor<f32>
  %m = ten.reduce min %x over [0, 1] : tensor<f32>
  func.return %s, %m : tensor<f32>, tensor<f32>
}

// -----

// A few long rows are not worth fusing, since one thread would have each. The call says so.
// CHECK-LABEL: func.func @long
// CHECK-NEXT:  kern.call @sum
// CHECK-NEXT:  kern.call @div{{.*}}ten.reduce at {{.*}}: its few long rows must be split among threads
func.func @long(%x: tensor<100000xf32>) -> tensor<100000xf32> {
  %s = ten.reduce add %x over [0] : tensor<f32>
  %ss = ten.broadcast %s as [] : tensor<100000xf32>
  %y = ten.div %x, %ss : tensor<100000xf32>
  func.return %y : tensor<100000xf32>
}
