// Doubles %x until it is 10 or more. Then a switch gives the second value that the loop went through.
func.func @main(%x: tensor<f32>, %index: tensor<i32>) -> (tensor<f32>, tensor<1xf32>) {
  %ten = ten.constant 10.0 : tensor<f32>
  %first = ten.lt %x, %ten : tensor<i1>
  %done, %last, %all = ten.while max_steps 8 carry(%go = %first, %v = %x) with(%end = %ten) {
    %next = ten.add %v, %v : tensor<f32>
    %again = ten.lt %next, %end : tensor<i1>
    ten.yield %again, %next, %v
  } : tensor<i1>, tensor<f32>, tensor<8xf32>
  %second = ten.switch %index of(%all) case(%unread) {
    %any = ten.undefined : tensor<1xf32>
    ten.yield %any
  } case(%rows) {
    %row = ten.slice %rows from [1] to [2] step [1] : tensor<1xf32>
    ten.yield %row
  } : tensor<1xf32>
  func.return %last, %second : tensor<f32>, tensor<1xf32>
}
