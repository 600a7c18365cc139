stepwell 1
# PASS: split-scans, dead-code

# The totals of the 141 parts are themselves too many for one thread.
graph.func @f (%x: i64[4500, 2]{2, 1}) {
  %0 = graph.scan add %x {dim = 0}
  %1 = graph.materialize %0 : i64[4500, 2]{2, 1}
  return %1
}
# CHECK: graph.scan add
# CHECK: {dim = 1} : i64[5, 32, 1, 2]
# CHECK: {dim = 1} : i64[141, 32, 2]
