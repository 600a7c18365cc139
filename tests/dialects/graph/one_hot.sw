stepwell 1
# PASS: compare-positions, dead-code

# One element in each row is compared for. Two might collide, and stay a scatter.
graph.func @f sizes(n) (%labels: i64[4, 1]{1, 1}, %terms: f32[4, 1]{1, 1}) {
  %two = const 2 : i64[]
  %positions = add %labels, %two
  %half = const 0.5 : f32[]
  %start = graph.broadcast %half : f32[4, n]
  %one = graph.scatter %start[%positions], %terms {dims = [0, none], combiner = add}
  %0 = graph.broadcast %positions : i64[4, 2]
  %1 = graph.broadcast %terms : f32[4, 2]
  %both = graph.scatter %start[%0], %1 {dims = [0, none], combiner = add}
  %2 = graph.materialize %one : f32[4, n]{n, 1}
  %3 = graph.materialize %both : f32[4, n]{n, 1}
  return %2, %3
}
# CHECK-NOT: graph.scatter
# CHECK: check
# CHECK: select
# CHECK: graph.scatter
# CHECK-NOT: graph.scatter
