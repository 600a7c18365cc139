stepwell 1
# PASS: narrow-attention, dead-code

graph.func @widened (%q: f16[2, 5, 8]{40, 8, 1}, %k: f16[2, 8, 5]{40, 5, 1}, %v: f16[2, 5, 8]{40, 8, 1}) {
  %half = const 0.5 : f32[]
  %one = const 1.0 : f32[]
  %0 = cast %q to f32
  %1 = mul %0, %half
  %2 = cast %k to f32
  %3 = mul %2, %half
  %4 = graph.transpose %3 {perm = [0, 2, 1]}
  %5 = cast %v to f32
  %6, %7 = graph.attention %1, %4, %5 scale %one
  %8 = cast %6 to f16
  %9 = graph.materialize %8 : f16[2, 5, 8]{40, 8, 1}
  return %9
}
# CHECK: const 0.25
# CHECK: graph.attention %0, %4, %2 scale %3

graph.func @kept_wide (%x: f16[2, 5, 8]{40, 8, 1}) {
  %one = const 1.0 : f32[]
  %0 = cast %x to f32
  %1, %2 = graph.attention %0, %0, %0 scale %one
  %3 = graph.materialize %1 : f32[2, 5, 8]{40, 8, 1}
  return %3
}
# CHECK: cast %0 to f32
# CHECK-NEXT: graph.attention %2, %2, %2
