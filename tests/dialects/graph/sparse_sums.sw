stepwell 1
# PASS: sum-sparse-rows, dead-code

graph.func @f (%tokens: i64[6, 1]{1, 1}, %rows: f32[6, 4]{4, 1}) {
  %zero = const 0.0 : f32[]
  %table = graph.broadcast %zero : f32[50, 4]
  %valid = abs %tokens
  %at = graph.broadcast %valid : i64[6, 4]
  %sums = graph.scatter %table[%at], %rows {dims = [none, 1], combiner = add}
  %rounded = cast %sums to bf16
  %0 = graph.materialize %rounded : bf16[50, 4]{4, 1}
  return %0
}
# CHECK-NOT: f32[50, 4]
# CHECK: combiner = add} : f32[6, 4]
# CHECK-NOT: f32[50, 4]
# CHECK: return
