stepwell 1
# PASS: follow-axes, dead-code

# The clamp never changes the row, but it does change the column.
graph.func @f (%x: f32[4, 3]{3, 1}) {
  %last = const 3 : i64[]
  %edge = const 2 : i64[]
  %i = graph.iota {dim = 0} : i64[4, 5]
  %j = graph.iota {dim = 1} : i64[4, 5]
  %row = min %i, %last
  %column = min %j, %edge
  %y = graph.gather %x[%row, %column] {dims = [none, none]}
  %z = graph.scatter %x[%row, %column], %y {dims = [none, none], combiner = add}
  %0 = graph.materialize %z : f32[4, 3]{3, 1}
  return %0
}
# CHECK: {dims = [0, none]}
# CHECK: {dims = [0, none], combiner = add}
