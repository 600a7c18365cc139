stepwell 1
# PASS: upload-numbers
# The calls name the CPU, so that any machine can interpret them.

graph.func @f (%a: f64[]{} host, %b: f64[]{} host, %row: f64[4]{1} host) {
  %0 = host.call aten._to_copy.default(%a) {arguments = "input[0], device=device('cpu')", computes = false} : f64[]{}
  %1 = host.call aten._to_copy.default(%row) {arguments = "input[0], device=device('cpu')", computes = false} : f64[4]{1}
  %2 = host.call aten._to_copy.default(%b) {arguments = "input[0], device=device('cpu')", computes = false} : f64[]{}
  %3 = sub %0, %2
  %4 = graph.materialize %3 : f64[]{}
  return %4, %1
}
# CHECK: %3 = host.call aten.stack.default(%0, %1) {arguments = "[input[0], input[1]]"
# CHECK-NEXT: %4 = host.call aten._to_copy.default(%3) {arguments = "input[0], device=device('cpu'), non_blocking=True"
# CHECK-NEXT: %5 = host.alias %4 : f64[]{}
# CHECK-NEXT: host.call aten._to_copy.default(%2) {arguments = "input[0], device=device('cpu')",
# CHECK-NEXT: %7 = host.alias %4 at 1
# CHECK-NEXT: sub %5, %7
