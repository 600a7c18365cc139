stepwell 1
# PASS: stack-shared-heads, skip-masked-tiles, canonicalize, cse, dead-code

graph.func @two_layers (%q: f32[2, 3, 8]{24, 8, 1}, %k: f32[2, 1100, 8]{8800, 8, 1}, %seen: bool[1100]{1}) {
  %scale = const 0.5 : f32[]
  %mask = graph.broadcast %seen : bool[2, 3, 1100]
  %first, %mass = graph.attention %q, %k, %k scale %scale mask %mask
  %second, %more = graph.attention %first, %k, %k scale %scale mask %mask
  %out = graph.materialize %second : f32[2, 3, 8]{24, 8, 1}
  return %out
}
# CHECK: @two_layers
# CHECK: bool[1, 1, 9, 128]
# CHECK: until
# CHECK-NOT: graph.reduce
# CHECK: until

graph.func @a_bias_for_each_head (%q: f32[2, 3, 8]{24, 8, 1}, %k: f32[2, 1100, 8]{8800, 8, 1}, %bias: f32[2, 3, 1100]{3300, 1100, 1}) {
  %scale = const 0.5 : f32[]
  %result, %mass = graph.attention %q, %k, %k scale %scale bias %bias
  %out = graph.materialize %result : f32[2, 3, 8]{24, 8, 1}
  return %out
}
# CHECK: @a_bias_for_each_head
# CHECK-NOT: until

graph.func @grouped_queries (%q: f16[128, 1, 8]{8, 8, 1}, %k: f16[64, 1, 5, 8]{40, 40, 8, 1}) {
  %scale = const 0.5 : f32[]
  %repeated = graph.broadcast %k : f16[64, 2, 5, 8]
  %keys = graph.reshape %repeated : f16[128, 5, 8]
  %result, %mass = graph.attention %q, %keys, %keys scale %scale
  %out = graph.materialize %result : f32[128, 1, 8]{8, 8, 1}
  return %out
}
# CHECK: @grouped_queries
# CHECK: : f32[64, 2, 8], f32[64, 2]
