// RUN: backlit-opt %s -p autodiff,remat | filecheck %s --check-prefix=ALL
// RUN: backlit-opt %s -p 'autodiff,remat{budget="1MiB"}' | filecheck %s --check-prefix=LEAN
// RUN: not backlit-opt %s -p 'autodiff,remat{budget=1000}' 2>&1 | filecheck %s --check-prefix=NONE

// Each activation takes 256 KiB. All five fit with no budget.
// ALL:     @main
// ALL-NOT: ten.barrier

// Under one, the first layer runs again from the arguments, when its gradient needs it.
// LEAN:      host.budget = 1048576
// LEAN:      %[[X:\w+]], %[[W:\w+]], %{{\w+}} = ten.barrier %x, %w,
// LEAN-NEXT: ten.contract "ni,io->no" %[[X]], %[[W]] {ten.recomputed}

// NONE: budget.mlir:{{.*}} error: the program needs {{.*}} and the budget is 1000 B
// NONE: 256 KiB: tensor<8192x8xf32> from {{.*}}budget.mlir
// NONE: hint: raise the budget to {{[0-9]+}} bytes

func.func @main(%x: tensor<8192x8xf32>, %w: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %a = func.call @layer(%x, %w) : (tensor<8192x8xf32>, tensor<8x8xf32>) -> tensor<8192x8xf32>
  %b = func.call @layer(%a, %w) : (tensor<8192x8xf32>, tensor<8x8xf32>) -> tensor<8192x8xf32>
  %c = func.call @layer(%b, %w) : (tensor<8192x8xf32>, tensor<8x8xf32>) -> tensor<8192x8xf32>
  %d = func.call @layer(%c, %w) : (tensor<8192x8xf32>, tensor<8x8xf32>) -> tensor<8192x8xf32>
  %e = func.call @layer(%d, %w) : (tensor<8192x8xf32>, tensor<8x8xf32>) -> tensor<8192x8xf32>
  %dw = grad.of %e given %x wrt %w : tensor<8x8xf32>
  return %dw : tensor<8x8xf32>
}

func.func private @layer(%x: tensor<8192x8xf32>, %w: tensor<8x8xf32>) -> tensor<8192x8xf32> {
  %z = ten.contract "ni,io->no" %x, %w : tensor<8192x8xf32>
  %y = ten.exp %z : tensor<8192x8xf32>
  return %y : tensor<8192x8xf32>
}
