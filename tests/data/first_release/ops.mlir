// Every op of `ten` and `grad` as the first release wrote it. Do not edit: add a file for later ops.

func.func @floats(%x: tensor<2xf64>, %y: tensor<2xf64>) -> (tensor<62xf64>, tensor<12xi1>) {
  %neg = ten.neg %x : tensor<2xf64>
  %abs = ten.abs %x : tensor<2xf64>
  %sign = ten.sign %x : tensor<2xf64>
  %floor = ten.floor %x : tensor<2xf64>
  %ceil = ten.ceil %x : tensor<2xf64>
  %trunc = ten.trunc %x : tensor<2xf64>
  %round = ten.round %x : tensor<2xf64>
  %sqrt = ten.sqrt %y : tensor<2xf64>
  %rsqrt = ten.rsqrt %y : tensor<2xf64>
  %cbrt = ten.cbrt %x : tensor<2xf64>
  %exp = ten.exp %x : tensor<2xf64>
  %expm1 = ten.expm1 %x : tensor<2xf64>
  %log = ten.log %y : tensor<2xf64>
  %log1p = ten.log1p %y : tensor<2xf64>
  %sin = ten.sin %x : tensor<2xf64>
  %cos = ten.cos %x : tensor<2xf64>
  %tan = ten.tan %x : tensor<2xf64>
  %tanh = ten.tanh %x : tensor<2xf64>
  %sigmoid = ten.sigmoid %x : tensor<2xf64>
  %erf = ten.erf %x : tensor<2xf64>
  %erfc = ten.erfc %x : tensor<2xf64>
  %add = ten.add %x, %y : tensor<2xf64>
  %sub = ten.sub %x, %y : tensor<2xf64>
  %mul = ten.mul %x, %y : tensor<2xf64>
  %div = ten.div %x, %y : tensor<2xf64>
  %rem = ten.rem %x, %y : tensor<2xf64>
  %pow = ten.pow %y, %x : tensor<2xf64>
  %atan2 = ten.atan2 %x, %y : tensor<2xf64>
  %max = ten.max %x, %y : tensor<2xf64>
  %min = ten.min %x, %y : tensor<2xf64>
  %chain = ten.chain %x, %y : tensor<2xf64>
  %eq = ten.eq %max, %y : tensor<2xi1>
  %ne = ten.ne %max, %y : tensor<2xi1>
  %lt = ten.lt %min, %y : tensor<2xi1>
  %le = ten.le %min, %y : tensor<2xi1>
  %gt = ten.gt %max, %y : tensor<2xi1>
  %ge = ten.ge %max, %y : tensor<2xi1>
  %numbers = ten.concat %neg, %abs, %sign, %floor, %ceil, %trunc, %round, %sqrt, %rsqrt, %cbrt, %exp,
      %expm1, %log, %log1p, %sin, %cos, %tan, %tanh, %sigmoid, %erf, %erfc, %add, %sub, %mul, %div,
      %rem, %pow, %atan2, %max, %min, %chain along 0 : tensor<62xf64>
  %truths = ten.concat %eq, %ne, %lt, %le, %gt, %ge along 0 : tensor<12xi1>
  func.return %numbers, %truths : tensor<62xf64>, tensor<12xi1>
}

func.func @bits() -> (tensor<12xui32>, tensor<3xf16>, tensor<2xbf16>) {
  %x = ten.constant 12 : tensor<1xui32>
  %y = ten.constant [5] : tensor<1xui32>
  %zero = ten.constant "0x00000000" : tensor<1xui32>
  %true = ten.constant true : tensor<1xi1>
  %float = ten.constant 1.5 : tensor<1xf32>
  %not = ten.not %x : tensor<1xui32>
  %and = ten.and %x, %y : tensor<1xui32>
  %or = ten.or %x, %y : tensor<1xui32>
  %xor = ten.xor %x, %y : tensor<1xui32>
  %shl = ten.shl %x, %y : tensor<1xui32>
  %shr = ten.shr %not, %y : tensor<1xui32>
  %popcount = ten.popcount %x : tensor<1xui32>
  %clz = ten.clz %x : tensor<1xui32>
  %threefry = ten.threefry %zero, %zero, %zero, %zero : tensor<1xui32>
  %select = ten.select %true, %x, %y : tensor<1xui32>
  %cast = ten.cast %float : tensor<1xf32> -> tensor<1xui32>
  %bitcast = ten.bitcast %float : tensor<1xf32> -> tensor<1xui32>
  %all = ten.concat %not, %and, %or, %xor, %shl, %shr, %popcount, %clz, %threefry, %select, %cast,
      %bitcast along 0 : tensor<12xui32>
  %odd = ten.constant [-inf, nan, -0.0] : tensor<3xf16>
  %brain = ten.constant "0x803F00C0" : tensor<2xbf16>
  func.return %all, %odd, %brain : tensor<12xui32>, tensor<3xf16>, tensor<2xbf16>
}

func.func @movement(%x: tensor<2x3xf32> {ten.replaced_by = 7})
    -> (tensor<2x3xf32>, tensor<2x2x3xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<1x2xf32>,
        tensor<3x6xf32>, tensor<2xf32>, tensor<2x3xf32>, tensor<2x3xf32>) {
  %iota = ten.iota along 1 : tensor<2x3xf32>
  %broadcast = ten.broadcast %x as [0, 2] : tensor<2x3xf32> -> tensor<2x2x3xf32>
  %reshape = ten.reshape %x : tensor<2x3xf32> -> tensor<3x2xf32>
  %permute = ten.permute %x by [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  %slice = ten.slice %x from [1, 0] to [2, 3] step [1, 2] : tensor<2x3xf32> -> tensor<1x2xf32>
  %nine = ten.constant 9.0 : tensor<f32>
  %pad = ten.pad %x with %nine low [1, 0] high [0, 1] interior [0, 1] : tensor<3x6xf32>
  %at = ten.constant [-1, 0] : tensor<2xi32>
  %gather = ten.gather %x[%at] axes [1] batch [0] wrap : tensor<2xf32>
  %scatter = ten.scatter add %gather into %x[%at] axes [1] batch [0] drop : tensor<2x3xf32>
  %reverse = ten.reverse %x along [1] : tensor<2x3xf32>
  %barrier = ten.barrier %reverse id 0 : tensor<2x3xf32>
  func.return %iota, %broadcast, %reshape, %permute, %slice, %pad, %gather, %scatter, %barrier
      : tensor<2x3xf32>, tensor<2x2x3xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<1x2xf32>,
        tensor<3x6xf32>, tensor<2xf32>, tensor<2x3xf32>, tensor<2x3xf32>
}

func.func @sums(%x: tensor<2x3xf32>)
    -> (tensor<3xf32>, tensor<2xi64>, tensor<2x3xf32>, tensor<2x2xf32>, tensor<2xf32>,
        tensor<3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>, tensor<3xf32>) {
  %sum = ten.reduce add %x over [0] : tensor<2x3xf32> -> tensor<3xf32>
  %argmax = ten.reduce argmax %x over [1] : tensor<2x3xf32> -> tensor<2xi64>
  %cumulate = ten.cumulate mul %x along 1 reverse : tensor<2x3xf32>
  %contract = ten.contract "mk,nk->mn" %x, %x tf32 : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<2x2xf32>
  %compute = ten.compute (i: 2) add (k: 3) (%a = %x[i, k + i] if 0 <= k + i < 3, %b = %sum[k]) {
    %p = ten.mul %a, %b : tensor<f32>
    ten.yield %p
  } : tensor<2x3xf32>, tensor<3xf32> -> tensor<2xf32>
  %last, %stack = ten.scan 2 reverse carry(%c = %sum) over(%row = %x) with(%w = %sum) {
    %scaled = ten.mul %row, %w : tensor<3xf32>
    %next = ten.add %c, %scaled : tensor<3xf32>
    ten.yield %next, %c
  } : tensor<3xf32>, tensor<2x3xf32>
  %two = ten.constant 2.0 : tensor<f32>
  %ten = ten.constant 10.0 : tensor<f32>
  %y0, %y1, %totals = ten.foreach over(%e = [%x, %sum]) each(%s = [%two, %ten]) with(%t = %two) {
    %total = ten.fold add %e : tensor<f32>
    %times = ten.mul %e, %s : tensor<f32>
    %y = ten.sub %times, %t : tensor<f32>
    ten.yield %y, %total
  } : tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>
  %mean = ten.all_reduce mean %sum wire bf16 : tensor<3xf32> -> tensor<3xf32>
  func.return %sum, %argmax, %cumulate, %contract, %compute, %last, %stack, %y0, %y1, %totals, %mean
      : tensor<3xf32>, tensor<2xi64>, tensor<2x3xf32>, tensor<2x2xf32>, tensor<2xf32>,
        tensor<3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>, tensor<3xf32>
}

// Every score is 0 but for the bias, so the weights of the second query are 1/4 and 3/4.
func.func @attention(%v: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>) {
  %zero = ten.constant 0.0 : tensor<2x2xf32>
  %bias = ten.constant [[0.0, 0.0], [-1.0986123, 0.0]] : tensor<2x2xf32>
  %mask = ten.constant true : tensor<2x2xi1>
  %twice = ten.constant 2.0 : tensor<2x2xf32>
  %out, %peak, %total = ten.attention %zero, %zero, %v scale 0.125 bias %bias mask %mask fill %zero
      dropout %twice causal zeroing : tensor<2x3xf32>, tensor<2xf32>, tensor<2xf32>
  %dq, %dk, %dv = ten.attention_grad %zero, %zero, %v, %v, %peak, %total, %peak scale 0.125
      bias %bias causal : tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x3xf32>
  func.return %out, %total, %dv : tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>
}

func.func private @same(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  func.return %x : tensor<2x3xf32>
}

func.func private @scaled(%x: tensor<2x3xf32>, %y: tensor<2x3xf32>, %dy: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %factor = grad.attribute "factor" : tensor<2x3xf32>
  %dx = ten.mul %dy, %factor : tensor<2x3xf32>
  func.return %dx : tensor<2x3xf32>
}

grad.rule @same by @scaled wrt [0] {factor = 1.0}

func.func @gradients(%input: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>) {
  %x = grad.variable %input : tensor<2x3xf32>
  %fixed = grad.stop %x : tensor<2x3xf32>
  %square = grad.checkpoint (%a = %x, %b = %fixed) {
    %p = ten.mul %a, %b : tensor<2x3xf32>
    ten.yield %p
  } : tensor<2x3xf32>
  %turned = grad.custom (%a = %square) {
    ten.yield %a
  } wrt [0] {
  ^rule(%a: tensor<2x3xf32>, %y: tensor<2x3xf32>, %dy: tensor<2x3xf32>):
    %da = ten.neg %dy : tensor<2x3xf32>
    ten.yield %da
  } : tensor<2x3xf32>
  %called = func.call @same(%turned) {factor = 3.0} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %loss = ten.reduce add %called over [0, 1] : tensor<f32>
  %dx = grad.of %loss wrt %x : tensor<2x3xf32>
  %given = grad.of %square given %input wrt %x : tensor<2x3xf32>
  func.return %dx, %given : tensor<2x3xf32>, tensor<2x3xf32>
}

// It needs four ranks to run.
func.func @exchange(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %all = ten.exchange %x among 4 scatter of "sum of f32[32]" : tensor<4x8xf32> -> tensor<4x8xf32>
  func.return %all : tensor<4x8xf32>
}
