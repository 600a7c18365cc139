stepwell 1
# PASS: canonicalize, share-buffers

# The rounding moves ahead of the reshape. Its one buffer then serves the product and the caller.
graph.func @f (%x: f32[2, 8, 16]{128, 16, 1}, %w: bf16[16, 16]{16, 1}) {
  %y = exp %x
  %rows = graph.reshape %y : f32[16, 16]
  %rounded = cast %rows to bf16
  %product = graph.matmul %rounded, %w
  %0 = graph.materialize %product : f32[16, 16]{16, 1}
  %1 = graph.materialize %rounded : bf16[16, 16]{16, 1}
  return %0, %1
}
# CHECK: to bf16 : bf16[2, 8, 16]
# CHECK: graph.matmul
# CHECK: : bf16[2, 8, 16]{128, 16, 1}
# CHECK-NEXT: host.alias
