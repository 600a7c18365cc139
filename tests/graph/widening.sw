stepwell 1
# PASS: widen-attention

graph.func @half (%q: bf16[2, 5, 8]{40, 8, 1}, %k: bf16[2, 7, 8]{56, 8, 1}) {
  %one = const 1.0 : f32[]
  %0, %1 = graph.attention %q, %k, %k scale %one
  %2 = graph.materialize %0 : f32[2, 5, 8]{40, 8, 1}
  return %2
}
# CHECK: %3 = cast %0 to f32
# CHECK: graph.attention %3, %4, %4 scale %2
