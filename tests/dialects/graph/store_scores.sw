stepwell 1
# PASS: store-scores, cse

graph.func @f (%q: f64[64, 8]{8, 1}, %k: f64[70, 8]{8, 1}, %g: f64[64, 8]{8, 1}, %expected: f64[64]{1}) {
  %scale = const 0.25 : f64[]
  %y, %log_mass, %peak = graph.attention %q, %k, %k scale %scale {gives_peak = true}
  %dq = graph.attention_gradient %q, %k, %k scale %scale grad %g rows %peak, %log_mass, %expected {of = query}
  %dv = graph.attention_gradient %q, %k, %k scale %scale grad %g rows %peak, %log_mass, %expected {of = value}
  %0 = graph.materialize %dq : f64[64, 8]{8, 1}
  %1 = graph.materialize %dv : f64[70, 8]{8, 1}
  return %0, %1
}
# CHECK: graph.softmax
# CHECK-NOT: graph.softmax
# CHECK-NOT: graph.attention_gradient
# CHECK: return
