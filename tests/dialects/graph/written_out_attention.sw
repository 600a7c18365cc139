stepwell 1
# PASS: canonicalize, recognize-attention, dead-code

graph.func @scaled_after_its_bias sizes(n) (%q: f32[6, n, 8]{8*n, 8, 1}, %bias: f32[2, 3, n, n]{3*n*n, n*n, n, 1}) {
  %keys = graph.transpose %q {perm = [0, 2, 1]}
  %flat = graph.matmul %q, %keys
  %scores = graph.reshape %flat : f32[2, 3, n, n]
  %biased = add %bias, %scores
  %four = const 4.0 : f32[]
  %scaled = div %biased, %four
  %weights = graph.softmax %scaled {dim = 3}
  %flat_weights = graph.reshape %weights : f32[6, n, n]
  %result = graph.matmul %flat_weights, %q
  %out = graph.materialize %result : f32[6, n, 8]{8*n, 8, 1}
  return %out
}
# CHECK: @scaled_after_its_bias
# CHECK-NOT: graph.matmul
# CHECK: div %1
# CHECK: const 0.25
# CHECK: graph.attention
# CHECK-NOT: graph.matmul

graph.func @softmax_down_the_columns (%q: f32[8, 8]{8, 1}) {
  %scores = graph.matmul %q, %q
  %weights = graph.softmax %scores {dim = 0}
  %result = graph.matmul %weights, %q
  %out = graph.materialize %result : f32[8, 8]{8, 1}
  return %out
}
# CHECK: @softmax_down_the_columns
# CHECK-NOT: graph.attention

graph.func @mask_turned_positive (%q: f32[8, 8]{8, 1}, %keep: bool[8, 8]{8, 1}) {
  %scores = graph.matmul %q, %q
  %never = const -inf : f32[]
  %masked = select %keep, %scores, %never
  %minus = const -1.0 : f32[]
  %turned = mul %masked, %minus
  %weights = graph.softmax %turned {dim = 1}
  %result = graph.matmul %weights, %q
  %out = graph.materialize %result : f32[8, 8]{8, 1}
  return %out
}
# CHECK: @mask_turned_positive
# CHECK: similarity %6 :
