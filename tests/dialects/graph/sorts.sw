stepwell 1
# PASS: expand-sorts, dead-code

# Three tiles take two merges.
graph.func @merges (%x: i32[2, 9000]{9000, 1}) {
  %0 = graph.argsort %x
  %1 = graph.materialize %0 : i64[2, 9000]{9000, 1}
  return %1
}
# CHECK: graph.sort
# CHECK: {bitonic = true}
# CHECK: {bitonic = true}
# CHECK-NOT: graph.scatter
# CHECK: return

# A short key and its position fit in 32 bits.
graph.func @narrow (%x: i16[2, 100]{100, 1}) {
  %0 = graph.argsort %x
  %1 = graph.materialize %0 : i64[2, 100]{100, 1}
  return %1
}
# CHECK: i32[2, 1, 128]
# CHECK: graph.sort

# No number of merges would serve every length.
graph.func @radix sizes(n) (%x: i8[2, n]{n, 1}) {
  %0 = graph.argsort %x
  %1 = graph.materialize %0 : i64[2, n]{n, 1}
  return %1
}
# CHECK: graph.sort
# CHECK: graph.scatter
# CHECK-NOT: graph.argsort

# Positions in a row of 300 are sorted as 16-bit keys, in one pass.
graph.func @positions (%x: i16[2, 300]{300, 1}) {
  %0 = graph.argsort %x
  %1 = graph.argsort %0
  %2 = graph.materialize %1 : i64[2, 300]{300, 1}
  return %2
}
# CHECK: graph.sort
# CHECK-NOT: graph.reduce
# CHECK: graph.sort
# CHECK-NOT: graph.sort
# CHECK: return
