stepwell 1
# PASS: widen-bytes

graph.func @two_matrices (%a: i8[3, 8]{8, 1}, %b: i8[8, 5]{1, 8}) {
  %sums = graph.byte_matmul %a, %b
  %out = graph.materialize %sums : i32[3, 5]{5, 1}
  return %out
}
# CHECK: @two_matrices
# CHECK: graph.byte_matmul

graph.func @one_row (%a: i8[1, 8]{8, 1}, %b: i8[8, 5]{1, 8}) {
  %sums = graph.byte_matmul %a, %b
  %out = graph.materialize %sums : i32[1, 5]{5, 1}
  return %out
}
# CHECK: @one_row
# CHECK: to bf16
# CHECK: graph.block_matmul
