stepwell 1
# PASS: multiply-tables, dead-code

# Each of 12 positions multiplies by 12 rows out of a table of 5.
graph.func @f (%queries: f32[12, 3, 4]{12, 4, 1}, %table: f32[5, 4]{4, 1}, %distances: i64[12, 12]{12, 1}) {
  %two = const 2 : i64[]
  %0 = add %distances, %two
  %1 = graph.reshape %0 : i64[12, 12, 1]
  %rows = graph.broadcast %1 : i64[12, 12, 4]
  %picked = graph.gather %table[%rows] {dims = [none, 2]}
  %2 = graph.transpose %picked {perm = [0, 2, 1]}
  %scores = graph.matmul %queries, %2
  %3 = graph.materialize %scores : f32[12, 3, 12]{36, 12, 1}
  return %3
}
# CHECK-NOT: graph.gather
# CHECK: : f32[12, 3, 5]
# CHECK: {dims = [0, 1, none]} : f32[12, 3, 12]
