// RUN: backlit-opt %s -p simplify | filecheck %s

// x * y and y * x are one value, and the unused exp goes.
// CHECK-LABEL: @repeated_and_dead
// CHECK-NEXT: %a = ten.mul %x, %y
// CHECK-NEXT: return %a, %a
func.func @repeated_and_dead(%x: tensor<3xf32>, %y: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %a = ten.mul %x, %y : tensor<3xf32>
  %b = ten.mul %y, %x : tensor<3xf32>
  %dead = ten.exp %b : tensor<3xf32>
  return %a, %b : tensor<3xf32>, tensor<3xf32>
}

// x - 0 and x * 1 are x. But -0 + 0 is not -0, and NaN * 0 is not 0.
// CHECK-LABEL: @only_exact
// CHECK-NEXT: %zero = ten.constant 0.0
// CHECK-NEXT: %c = ten.add %x, %zero
// CHECK-NEXT: ten.mul %c, %zero
func.func @only_exact(%x: tensor<3xf32>) -> tensor<3xf32> {
  %zero = ten.constant 0.0 : tensor<3xf32>
  %one = ten.exp %zero : tensor<3xf32>
  %a = ten.sub %x, %zero : tensor<3xf32>
  %b = ten.mul %one, %a : tensor<3xf32>
  %c = ten.add %b, %zero : tensor<3xf32>
  %d = ten.mul %c, %zero : tensor<3xf32>
  return %d : tensor<3xf32>
}

// Widening and narrowing again is nothing. Narrowing and widening again rounds.
// CHECK-LABEL: @casts
// CHECK-NEXT: %c = ten.cast %y
// CHECK-NEXT: %d = ten.cast %c
// CHECK-NEXT: return %x, %d
func.func @casts(%x: tensor<3xbf16>, %y: tensor<3xf32>) -> (tensor<3xbf16>, tensor<3xf32>) {
  %a = ten.cast %x : tensor<3xf32>
  %b = ten.cast %a : tensor<3xbf16>
  %c = ten.cast %y : tensor<3xbf16>
  %d = ten.cast %c : tensor<3xf32>
  return %b, %d : tensor<3xbf16>, tensor<3xf32>
}

// A chain needs its test for zero only if the factor may not be finite.
// CHECK-LABEL: @chain
// CHECK:      %a = ten.mul %g, %two
// CHECK-NEXT: ten.chain %a, %inf
func.func @chain(%g: tensor<3xf32>) -> tensor<3xf32> {
  %two = ten.constant 2.0 : tensor<3xf32>
  %inf = ten.constant inf : tensor<3xf32>
  %a = ten.chain %g, %two : tensor<3xf32>
  %b = ten.chain %a, %inf : tensor<3xf32>
  return %b : tensor<3xf32>
}

// Work on a broadcast is done before it, on fewer elements.
// CHECK-LABEL: @before_broadcast
// CHECK-NEXT: %[[ONE:\w+]] = ten.constant 1.0 : tensor<3xf32>
// CHECK-NEXT: %[[SMALL:\w+]] = ten.div %[[ONE]], %x : tensor<3xf32>
// CHECK-NEXT: ten.broadcast %[[SMALL]] as [0]
func.func @before_broadcast(%x: tensor<3xf32>) -> tensor<3x5xf32> {
  %one = ten.constant 1.0 : tensor<3x5xf32>
  %b = ten.broadcast %x as [0] : tensor<3x5xf32>
  %y = ten.div %one, %b : tensor<3x5xf32>
  return %y : tensor<3x5xf32>
}

// CHECK-LABEL: @scatter_into_sum
// CHECK-NEXT: %[[Y:\w+]] = ten.scatter add %u into %x[%i]
// CHECK-NEXT: return %[[Y]]
func.func @scatter_into_sum(%x: tensor<5xf32>, %u: tensor<2xf32>, %i: tensor<2xi32>) -> tensor<5xf32> {
  %zeros = ten.constant 0.0 : tensor<5xf32>
  %s = ten.scatter add %u into %zeros[%i] axes [0] wrap : tensor<5xf32>
  %y = ten.add %s, %x : tensor<5xf32>
  return %y : tensor<5xf32>
}
