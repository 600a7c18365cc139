stepwell 1
# PASS: spread-sums, dead-code

graph.func @many_terms (%x: f32[2]{1}, %updates: f32[200]{1}) {
  %one = const 1 : i64[]
  %index = graph.broadcast %one : i64[200]
  %sums = graph.scatter %x[%index], %updates {dims = [none], combiner = add}
  %out = graph.materialize %sums : f32[2]{1}
  return %out
}
# CHECK: combiner = add} : f32[10, 2]
# CHECK: graph.reduce
