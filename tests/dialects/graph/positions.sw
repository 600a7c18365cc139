stepwell 1
# PASS: fold-positions, dead-code

graph.func @causal_and_padded sizes(n) (%q: f32[n, 8]{8, 1}, %real: bool[n]{1}) {
  %row = graph.iota {dim = 0} : i64[n, n]
  %key = graph.iota {dim = 1} : i64[n, n]
  %future = lt %row, %key
  %past = not %future
  %columns = graph.gather %real[%key] {dims = [none]}
  %mask = and %past, %columns
  %scale = const 0.5 : f32[]
  %result, %mass = graph.attention %q, %q, %q scale %scale mask %mask
  %out = graph.materialize %result : f32[n, 8]{8, 1}
  return %out
}
# CHECK: @causal_and_padded
# CHECK-NEXT: %2 = graph.broadcast %1 : bool[n, n]
# CHECK: mask %2 {causal = true}

graph.func @strictly_causal_is_not_causal (%q: f32[4, 8]{8, 1}) {
  %row = graph.iota {dim = 0} : i64[4, 4]
  %key = graph.iota {dim = 1} : i64[4, 4]
  %mask = lt %key, %row
  %scale = const 0.5 : f32[]
  %result, %mass = graph.attention %q, %q, %q scale %scale mask %mask
  %out = graph.materialize %result : f32[4, 8]{8, 1}
  return %out
}
# CHECK: @strictly_causal_is_not_causal
# CHECK-NOT: causal = true

graph.func @steps_of_a_range sizes(n >= 2) () {
  %range = graph.iota {dim = 0} : i64[n]
  %before = const -1 : i64[1]
  %longer = graph.concat %before, %range {dim = 0}
  %previous = graph.slice %longer {dim = 0, start = 0, shape = [n], steps = [1]}
  %steps = sub %range, %previous
  %out = graph.materialize %steps : i64[n]{1}
  return %out
}
# CHECK: @steps_of_a_range
# CHECK-NEXT: const 1 : i64[]

graph.func @a_gather_that_may_fail_stays sizes(n) (%table: f32[9]{1}) {
  %three = graph.iota {dim = 0} : i64[3]
  %doubled = add %three, %three
  %sure = graph.gather %table[%doubled] {dims = [none]}
  %range = graph.iota {dim = 0} : i64[n]
  %unsure = graph.gather %table[%range] {dims = [none]}
  %first = graph.materialize %sure : f32[3]{1}
  %second = graph.materialize %unsure : f32[n]{1}
  return %first, %second
}
# CHECK: @a_gather_that_may_fail_stays
# CHECK-NEXT: graph.slice %0 {dim = 0, start = 0, shape = [3], steps = [2]}
# CHECK: graph.gather

graph.func @finite_causal_bias (%q: f32[3, 8]{8, 1}, %keep: bool[3, 3]{3, 1}) {
  %rows = graph.iota {dim = 0} : i64[3, 3]
  %keys = graph.iota {dim = 1} : i64[3, 3]
  %causal = le %keys, %rows
  %padded = and %causal, %keep
  %zero = const 0.0 : f32[]
  %low = const -65504.0 : f32[]
  %half = const 0.5 : f32[]
  %plain = select %causal, %zero, %low
  %may_hide_a_row = select %padded, %zero, %low
  %a, %a_mass = graph.attention %q, %q, %q scale %half bias %plain {bias_from_mask = true}
  %b, %b_mass = graph.attention %a, %q, %q scale %half bias %may_hide_a_row {bias_from_mask = true}
  %c, %c_mass = graph.attention %b, %q, %q scale %half bias %plain
  %out = graph.materialize %c : f32[3, 8]{8, 1}
  return %out
}
# CHECK: @finite_causal_bias
# CHECK: {causal = true}
# CHECK-NEXT: {bias_from_mask = true}
# CHECK-NEXT: bias %
