// ops.mlir as the first release printed it with --print-op-generic. Do not edit.
"builtin.module"() ({
  "func.func"() <{sym_name = "floats", function_type = (tensor<2xf64>, tensor<2xf64>) -> (tensor<62xf64>, tensor<12xi1>)}> ({
  ^bb0(%x: tensor<2xf64>, %y: tensor<2xf64>):
    %neg = "ten.neg"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %abs = "ten.abs"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %sign = "ten.sign"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %floor = "ten.floor"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %ceil = "ten.ceil"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %trunc = "ten.trunc"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %round = "ten.round"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %sqrt = "ten.sqrt"(%y) : (tensor<2xf64>) -> tensor<2xf64>
    %rsqrt = "ten.rsqrt"(%y) : (tensor<2xf64>) -> tensor<2xf64>
    %cbrt = "ten.cbrt"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %exp = "ten.exp"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %expm1 = "ten.expm1"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %log = "ten.log"(%y) : (tensor<2xf64>) -> tensor<2xf64>
    %log1p = "ten.log1p"(%y) : (tensor<2xf64>) -> tensor<2xf64>
    %sin = "ten.sin"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %cos = "ten.cos"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %tan = "ten.tan"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %tanh = "ten.tanh"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %sigmoid = "ten.sigmoid"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %erf = "ten.erf"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %erfc = "ten.erfc"(%x) : (tensor<2xf64>) -> tensor<2xf64>
    %add = "ten.add"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %sub = "ten.sub"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %mul = "ten.mul"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %div = "ten.div"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %rem = "ten.rem"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %pow = "ten.pow"(%y, %x) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %atan2 = "ten.atan2"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %max = "ten.max"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %min = "ten.min"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %chain = "ten.chain"(%x, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>
    %eq = "ten.eq"(%max, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xi1>
    %ne = "ten.ne"(%max, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xi1>
    %lt = "ten.lt"(%min, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xi1>
    %le = "ten.le"(%min, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xi1>
    %gt = "ten.gt"(%max, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xi1>
    %ge = "ten.ge"(%max, %y) : (tensor<2xf64>, tensor<2xf64>) -> tensor<2xi1>
    %numbers = "ten.concat"(%neg, %abs, %sign, %floor, %ceil, %trunc, %round, %sqrt, %rsqrt, %cbrt, %exp, %expm1, %log, %log1p, %sin, %cos, %tan, %tanh, %sigmoid, %erf, %erfc, %add, %sub, %mul, %div, %rem, %pow, %atan2, %max, %min, %chain) <{axis = #ten.int<0>}> : (tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>, tensor<2xf64>) -> tensor<62xf64>
    %truths = "ten.concat"(%eq, %ne, %lt, %le, %gt, %ge) <{axis = #ten.int<0>}> : (tensor<2xi1>, tensor<2xi1>, tensor<2xi1>, tensor<2xi1>, tensor<2xi1>, tensor<2xi1>) -> tensor<12xi1>
    "func.return"(%numbers, %truths) : (tensor<62xf64>, tensor<12xi1>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "bits", function_type = () -> (tensor<12xui32>, tensor<3xf16>, tensor<2xbf16>)}> ({
    %x = "ten.constant"() <{value = "\0C\00\00\00"}> : () -> tensor<1xui32>
    %y = "ten.constant"() <{value = "\05\00\00\00"}> : () -> tensor<1xui32>
    %zero = "ten.constant"() <{value = "\00\00\00\00"}> : () -> tensor<1xui32>
    %true = "ten.constant"() <{value = "\01"}> : () -> tensor<1xi1>
    %float = "ten.constant"() <{value = "\00\00\C0?"}> : () -> tensor<1xf32>
    %not = "ten.not"(%x) : (tensor<1xui32>) -> tensor<1xui32>
    %and = "ten.and"(%x, %y) : (tensor<1xui32>, tensor<1xui32>) -> tensor<1xui32>
    %or = "ten.or"(%x, %y) : (tensor<1xui32>, tensor<1xui32>) -> tensor<1xui32>
    %xor = "ten.xor"(%x, %y) : (tensor<1xui32>, tensor<1xui32>) -> tensor<1xui32>
    %shl = "ten.shl"(%x, %y) : (tensor<1xui32>, tensor<1xui32>) -> tensor<1xui32>
    %shr = "ten.shr"(%not, %y) : (tensor<1xui32>, tensor<1xui32>) -> tensor<1xui32>
    %popcount = "ten.popcount"(%x) : (tensor<1xui32>) -> tensor<1xui32>
    %clz = "ten.clz"(%x) : (tensor<1xui32>) -> tensor<1xui32>
    %threefry = "ten.threefry"(%zero, %zero, %zero, %zero) : (tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>) -> tensor<1xui32>
    %select = "ten.select"(%true, %x, %y) : (tensor<1xi1>, tensor<1xui32>, tensor<1xui32>) -> tensor<1xui32>
    %cast = "ten.cast"(%float) : (tensor<1xf32>) -> tensor<1xui32>
    %bitcast = "ten.bitcast"(%float) : (tensor<1xf32>) -> tensor<1xui32>
    %all = "ten.concat"(%not, %and, %or, %xor, %shl, %shr, %popcount, %clz, %threefry, %select, %cast, %bitcast) <{axis = #ten.int<0>}> : (tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>, tensor<1xui32>) -> tensor<12xui32>
    %odd = "ten.constant"() <{value = "\00\FC\00~\00\80"}> : () -> tensor<3xf16>
    %brain = "ten.constant"() <{value = "\80?\00\C0"}> : () -> tensor<2xbf16>
    "func.return"(%all, %odd, %brain) : (tensor<12xui32>, tensor<3xf16>, tensor<2xbf16>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "movement", function_type = (tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x2x3xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<1x2xf32>, tensor<3x6xf32>, tensor<2xf32>, tensor<2x3xf32>, tensor<2x3xf32>), arg_attrs = [{ten.replaced_by = 7 : i64}]}> ({
  ^bb0(%x: tensor<2x3xf32>):
    %iota = "ten.iota"() <{axis = #ten.int<1>}> : () -> tensor<2x3xf32>
    %broadcast = "ten.broadcast"(%x) <{axes = #ten.ints<[0, 2]>}> : (tensor<2x3xf32>) -> tensor<2x2x3xf32>
    %reshape = "ten.reshape"(%x) : (tensor<2x3xf32>) -> tensor<3x2xf32>
    %permute = "ten.permute"(%x) <{order = #ten.ints<[1, 0]>}> : (tensor<2x3xf32>) -> tensor<3x2xf32>
    %slice = "ten.slice"(%x) <{start = #ten.ints<[1, 0]>, stop = #ten.ints<[2, 3]>, step = #ten.ints<[1, 2]>}> : (tensor<2x3xf32>) -> tensor<1x2xf32>
    %nine = "ten.constant"() <{value = "\00\00\10A"}> : () -> tensor<f32>
    %pad = "ten.pad"(%x, %nine) <{low = #ten.ints<[1, 0]>, high = #ten.ints<[0, 1]>, interior = #ten.ints<[0, 1]>}> : (tensor<2x3xf32>, tensor<f32>) -> tensor<3x6xf32>
    %at = "ten.constant"() <{value = "\FF\FF\FF\FF\00\00\00\00"}> : () -> tensor<2xi32>
    %gather = "ten.gather"(%x, %at) <{axes = #ten.ints<[1]>, batch = #ten.ints<[0]>, mode = #ten.word<wrap>}> : (tensor<2x3xf32>, tensor<2xi32>) -> tensor<2xf32>
    %scatter = "ten.scatter"(%x, %gather, %at) <{kind = #ten.word<add>, axes = #ten.ints<[1]>, batch = #ten.ints<[0]>, mode = #ten.word<drop>}> : (tensor<2x3xf32>, tensor<2xf32>, tensor<2xi32>) -> tensor<2x3xf32>
    %reverse = "ten.reverse"(%x) <{axes = #ten.ints<[1]>}> : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %barrier = "ten.barrier"(%reverse) <{id = #ten.int<0>}> : (tensor<2x3xf32>) -> tensor<2x3xf32>
    "func.return"(%iota, %broadcast, %reshape, %permute, %slice, %pad, %gather, %scatter, %barrier) : (tensor<2x3xf32>, tensor<2x2x3xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<1x2xf32>, tensor<3x6xf32>, tensor<2xf32>, tensor<2x3xf32>, tensor<2x3xf32>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "sums", function_type = (tensor<2x3xf32>) -> (tensor<3xf32>, tensor<2xi64>, tensor<2x3xf32>, tensor<2x2xf32>, tensor<2xf32>, tensor<3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>, tensor<3xf32>)}> ({
  ^bb0(%x: tensor<2x3xf32>):
    %sum = "ten.reduce"(%x) <{kind = #ten.word<add>, axes = #ten.ints<[0]>}> : (tensor<2x3xf32>) -> tensor<3xf32>
    %argmax = "ten.reduce"(%x) <{kind = #ten.word<argmax>, axes = #ten.ints<[1]>}> : (tensor<2x3xf32>) -> tensor<2xi64>
    %cumulate = "ten.cumulate"(%x) <{kind = #ten.word<mul>, axis = #ten.int<1>, reverse}> : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %contract = "ten.contract"(%x, %x) <{spec = #ten.text<"mk,nk->mn">, tf32}> : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x2xf32>
    %compute = "ten.compute"(%x, %sum) <{axes = #ten.axes<(i: 2)>, over = #ten.axes<(k: 3)>, reads = [#ten.access<(i: 2, k: 3) [i, i + k] if 0 <= i + k < 3>, #ten.access<(k: 3) [k]>], kind = #ten.word<add>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %p = "ten.mul"(%a, %b) : (tensor<f32>, tensor<f32>) -> tensor<f32>
      "ten.yield"(%p) : (tensor<f32>) -> ()
    }) : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2xf32>
    %last, %stack = "ten.scan"(%sum, %x, %sum) <{length = #ten.int<2>, reverse, carry_count = #ten.int<1>, sequence_count = #ten.int<1>}> ({
    ^bb0(%c: tensor<3xf32>, %row: tensor<3xf32>, %w: tensor<3xf32>):
      %scaled = "ten.mul"(%row, %w) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
      %next = "ten.add"(%c, %scaled) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
      "ten.yield"(%next, %c) : (tensor<3xf32>, tensor<3xf32>) -> ()
    }) : (tensor<3xf32>, tensor<2x3xf32>, tensor<3xf32>) -> (tensor<3xf32>, tensor<2x3xf32>)
    %two = "ten.constant"() <{value = "\00\00\00@"}> : () -> tensor<f32>
    %ten = "ten.constant"() <{value = "\00\00 A"}> : () -> tensor<f32>
    %y0, %y1, %totals = "ten.foreach"(%x, %sum, %two, %ten, %two) <{rows = #ten.int<2>, over_count = #ten.int<1>, each_count = #ten.int<1>}> ({
    ^bb0(%e: tensor<f32>, %s: tensor<f32>, %t: tensor<f32>):
      %total = "ten.fold"(%e) <{kind = #ten.word<add>}> : (tensor<f32>) -> tensor<f32>
      %times = "ten.mul"(%e, %s) : (tensor<f32>, tensor<f32>) -> tensor<f32>
      %y = "ten.sub"(%times, %t) : (tensor<f32>, tensor<f32>) -> tensor<f32>
      "ten.yield"(%y, %total) : (tensor<f32>, tensor<f32>) -> ()
    }) : (tensor<2x3xf32>, tensor<3xf32>, tensor<f32>, tensor<f32>, tensor<f32>) -> (tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>)
    %mean = "ten.all_reduce"(%sum) <{kind = #ten.word<mean>, wire = #ten.word<bf16>}> : (tensor<3xf32>) -> tensor<3xf32>
    "func.return"(%sum, %argmax, %cumulate, %contract, %compute, %last, %stack, %y0, %y1, %totals, %mean) : (tensor<3xf32>, tensor<2xi64>, tensor<2x3xf32>, tensor<2x2xf32>, tensor<2xf32>, tensor<3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>, tensor<3xf32>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "attention", function_type = (tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>)}> ({
  ^bb0(%v: tensor<2x3xf32>):
    %zero = "ten.constant"() <{value = "\00\00\00\00"}> : () -> tensor<2x2xf32>
    %bias = "ten.constant"() <{value = "\00\00\00\00\00\00\00\00T\9F\8C\BF\00\00\00\00"}> : () -> tensor<2x2xf32>
    %mask = "ten.constant"() <{value = "\01"}> : () -> tensor<2x2xi1>
    %twice = "ten.constant"() <{value = "\00\00\00@"}> : () -> tensor<2x2xf32>
    %out, %peak, %total = "ten.attention"(%zero, %zero, %v, %bias, %mask, %zero, %twice) <{scale = #ten.real<0.125>, bias, mask, fill, dropout, causal, zeroing}> : (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x3xf32>, tensor<2x2xf32>, tensor<2x2xi1>, tensor<2x2xf32>, tensor<2x2xf32>) -> (tensor<2x3xf32>, tensor<2xf32>, tensor<2xf32>)
    %dq, %dk, %dv = "ten.attention_grad"(%zero, %zero, %v, %v, %peak, %total, %peak, %bias) <{scale = #ten.real<0.125>, bias, causal}> : (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x3xf32>)
    "func.return"(%out, %total, %dv) : (tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "same", function_type = (tensor<2x3xf32>) -> tensor<2x3xf32>, sym_visibility = "private"}> ({
  ^bb0(%x: tensor<2x3xf32>):
    "func.return"(%x) : (tensor<2x3xf32>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "scaled", function_type = (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>, sym_visibility = "private"}> ({
  ^bb0(%x: tensor<2x3xf32>, %y: tensor<2x3xf32>, %dy: tensor<2x3xf32>):
    %factor = "grad.attribute"() <{key = #ten.text<"factor">}> : () -> tensor<2x3xf32>
    %dx = "ten.mul"(%dy, %factor) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
    "func.return"(%dx) : (tensor<2x3xf32>) -> ()
  }) : () -> ()
  "grad.rule"() <{function = @same, rule = @scaled, wrt = #ten.ints<[0]>}> {factor = 1.000000e+00 : f64} : () -> ()
  "func.func"() <{sym_name = "gradients", function_type = (tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>)}> ({
  ^bb0(%input: tensor<2x3xf32>):
    %x = "grad.variable"(%input) : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %fixed = "grad.stop"(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %square = "grad.checkpoint"(%x, %fixed) ({
    ^bb0(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>):
      %p = "ten.mul"(%a, %b) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
      "ten.yield"(%p) : (tensor<2x3xf32>) -> ()
    }) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
    %turned = "grad.custom"(%square) <{wrt = #ten.ints<[0]>}> ({
    ^bb0(%a_1: tensor<2x3xf32>):
      "ten.yield"(%a_1) : (tensor<2x3xf32>) -> ()
    }, {
    ^rule(%a_2: tensor<2x3xf32>, %y: tensor<2x3xf32>, %dy: tensor<2x3xf32>):
      %da = "ten.neg"(%dy) : (tensor<2x3xf32>) -> tensor<2x3xf32>
      "ten.yield"(%da) : (tensor<2x3xf32>) -> ()
    }) : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %called = "func.call"(%turned) <{callee = @same}> {factor = 3.000000e+00 : f64} : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %loss = "ten.reduce"(%called) <{kind = #ten.word<add>, axes = #ten.ints<[0, 1]>}> : (tensor<2x3xf32>) -> tensor<f32>
    %dx = "grad.of"(%loss, %x) <{target_count = #ten.int<1>}> : (tensor<f32>, tensor<2x3xf32>) -> tensor<2x3xf32>
    %given = "grad.of"(%square, %input, %x) <{target_count = #ten.int<1>}> : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
    "func.return"(%dx, %given) : (tensor<2x3xf32>, tensor<2x3xf32>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "exchange", function_type = (tensor<4x8xf32>) -> tensor<4x8xf32>}> ({
  ^bb0(%x: tensor<4x8xf32>):
    %all = "ten.exchange"(%x) <{ranks = #ten.int<4>, scatter, contents = #ten.text<"sum of f32[32]">}> : (tensor<4x8xf32>) -> tensor<4x8xf32>
    "func.return"(%all) : (tensor<4x8xf32>) -> ()
  }) : () -> ()
}) : () -> ()
