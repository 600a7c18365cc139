stepwell 1
# PASS: canonicalize, dead-code

graph.func @small_things_stay_small sizes(n) (%bias: f16[8]{1}) {
  %wide = graph.broadcast %bias : f16[n, 8]
  %up = cast %wide to f32
  %two = const 2.0 : f32[n, 8]
  %doubled = mul %up, %two
  %turned = graph.transpose %doubled {perm = [1, 0]}
  %out = graph.materialize %turned : f32[8, n]{n, 1}
  return %out
}
# CHECK: @small_things_stay_small
# CHECK-NEXT: cast %0 to f32 : f32[8]
# CHECK-NEXT: const 2.0 : f32[]
# CHECK-NEXT: mul %1, %2 : f32[8]
# CHECK-NEXT: graph.reshape %3 : f32[8, 1]
# CHECK-NEXT: graph.broadcast %4 : f32[8, n]

graph.func @constants_fold (%x: f32[4]{1}) {
  %half = const 0.5 : f32[2, 2]
  %one = add %half, %half
  %flat = graph.reshape %one : f32[4]
  %same = mul %x, %flat
  %out = graph.materialize %same : f32[4]{1}
  return %out
}
# CHECK: @constants_fold
# CHECK-NEXT: graph.materialize %0

graph.func @reshapes sizes(n) (%x: f32[6]{1}) {
  %rows = graph.broadcast %x : f32[n, 4, 6]
  %apart = graph.reshape %rows : f32[4*n, 2, 3]
  %mixed = graph.reshape %rows : f32[n, 24]
  %first = graph.materialize %apart : f32[4*n, 2, 3]{6, 3, 1}
  %second = graph.materialize %mixed : f32[n, 24]{24, 1}
  return %first, %second
}
# CHECK: @reshapes
# CHECK-NEXT: %1 = graph.broadcast %0 : f32[n, 4, 6]
# CHECK-NEXT: %2 = graph.reshape %0 : f32[1, 2, 3]
# CHECK-NEXT: graph.broadcast %2 : f32[4*n, 2, 3]
# CHECK-NEXT: graph.reshape %1 : f32[n, 24]

graph.func @rounding_and_nan_are_kept (%x: f32[4]{1}) {
  %down = cast %x to f16
  %up = cast %down to f32
  %zero = const 0.0 : f32[]
  %product = mul %up, %zero
  %out = graph.materialize %product : f32[4]{1}
  return %out
}
# CHECK: @rounding_and_nan_are_kept
# CHECK-NEXT: cast %0 to f16
# CHECK-NEXT: cast %1 to f32
# CHECK: mul
