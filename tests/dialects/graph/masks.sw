stepwell 1
# PASS: canonicalize, find-masks, dead-code

graph.func @padded_bias sizes(n) (%q: f16[2, n, 8]{8*n, 8, 1}, %keep: bool[n, n]{n, 1}) {
  %zero = const 0.0 : f16[]
  %never = const -inf : f16[n, n]
  %bias = select %keep, %zero, %never
  %padded = graph.pad %bias {dim = 1, start = 0, size = n - n % 8 + 8}
  %aligned = graph.slice %padded {dim = 1, start = 0, shape = [n], steps = [1]}
  %heads = graph.broadcast %aligned : f16[2, n, n]
  %wide = cast %heads to f32
  %scale = const 0.5 : f32[]
  %result, %mass = graph.attention %q, %q, %q scale %scale bias %wide
  %out = graph.materialize %result : f32[2, n, 8]{8*n, 8, 1}
  return %out
}
# CHECK: @padded_bias
# CHECK-NOT: select
# CHECK: %3 = graph.broadcast %1 : bool[2, n, n]
# CHECK-NEXT: scale %2 mask %3 :

graph.func @nothing_hidden (%q: f32[3, 8]{8, 1}) {
  %zero = const 0.0 : f32[3, 3]
  %all = const true : bool[3, 3]
  %scale = const 0.5 : f32[]
  %result, %mass = graph.attention %q, %q, %q scale %scale bias %zero mask %all
  %out = graph.materialize %result : f32[3, 8]{8, 1}
  return %out
}
# CHECK: @nothing_hidden
# CHECK: graph.attention %0, %0, %0 scale %1 :

graph.func @a_finite_bias_is_no_mask (%q: f32[3, 8]{8, 1}, %keep: bool[3, 3]{3, 1}) {
  %zero = const 0.0 : f32[]
  %low = const -10000.0 : f32[]
  %bias = select %keep, %zero, %low
  %result, %mass = graph.attention %q, %q, %q scale %low bias %bias
  %out = graph.materialize %result : f32[3, 8]{8, 1}
  return %out
}
# CHECK: @a_finite_bias_is_no_mask
# CHECK: scale %3 bias %4 :
