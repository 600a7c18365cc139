stepwell 1
# PASS: cse, dead-code

graph.func @twins (%x: f32[4]{1}) {
  %a = exp %x
  %b = exp %x
  %unused = sin %x
  %first = graph.materialize %a : f32[4]{1}
  %second = graph.materialize %b : f32[4]{1}
  return %first, %second
}
# Two outputs keep a buffer each.
# CHECK: @twins
# CHECK-NEXT: %1 = exp %0
# CHECK-NEXT: graph.materialize %1
# CHECK-NEXT: graph.materialize %1
