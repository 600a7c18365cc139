stepwell 1
# PASS: relax-similarities

graph.func @soft_cap (%q: f16[2, 3, 8]{24, 8, 1}, %k: f16[2, 8, 5]{40, 5, 1}, %v: f16[2, 5, 4]{20, 4, 1}) {
  %cap = const 4.0 : f32[]
  %products = graph.matmul %q, %k
  %rounded = cast %products to f16
  %wide = cast %rounded to f32
  %small = div %wide, %cap
  %bent = tanh %small
  %keys = graph.transpose %k {perm = [0, 2, 1]}
  %mixed, %mass = graph.attention %q, %keys, %v scale %cap similarity %bent
  %result = cast %mixed to f16
  %out = graph.materialize %result : f16[2, 3, 4]{12, 4, 1}
  return %out
}
# CHECK: graph.matmul
# CHECK-NOT: cast
# CHECK-NOT: div
# CHECK: recip_flush
# CHECK: similarity
