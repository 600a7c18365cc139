stepwell 1
# PASS: canonicalize, dead-code

graph.func @transposes sizes(n) (%x: f32[n, 4, 8]{32, 8, 1}) {
  %a = graph.transpose %x {perm = [1, 0, 2]}
  %b = graph.transpose %a {perm = [0, 2, 1]}
  %out = graph.materialize %b : f32[4, 8, n]{8*n, n, 1}
  return %out
}
# CHECK: @transposes
# CHECK-NEXT: %1 = graph.transpose %0 {perm = [1, 2, 0]} : f32[4, 8, n]
# CHECK-NEXT: graph.materialize %1

graph.func @round_trip sizes(n) (%x: f32[n, 1, 8]{8, 8, 1}) {
  %moves_a_one = graph.transpose %x {perm = [1, 0, 2]}
  %flat = graph.reshape %moves_a_one : f32[8*n]
  %back = graph.reshape %flat : f32[n, 1, 8]
  %out = graph.materialize %back : f32[n, 1, 8]{8, 8, 1}
  return %out
}
# CHECK: @round_trip
# CHECK-NEXT: graph.materialize %0

graph.func @slices (%x: f32[20]{1}) {
  %odd = graph.slice %x {dim = 0, start = 1, shape = [9], steps = [2]}
  %reversed = graph.slice %odd {dim = 0, start = 8, shape = [4], steps = [-1]}
  %out = graph.materialize %reversed : f32[4]{1}
  return %out
}
# CHECK: @slices
# CHECK-NEXT: graph.slice %0 {dim = 0, start = 17, shape = [4], steps = [-2]}

graph.func @slice_of_a_part sizes(n) (%x: f32[n]{1}, %y: f32[3]{1}) {
  %joined = graph.concat %x, %y {dim = 0}
  %second = graph.slice %joined {dim = 0, start = n, shape = [3], steps = [1]}
  %padded = graph.pad %second {dim = 0, start = 2, size = 8}
  %inside = graph.slice %padded {dim = 0, start = 2, shape = [3], steps = [1]}
  %across = graph.slice %padded {dim = 0, start = 3, shape = [3], steps = [1]}
  %first = graph.materialize %inside : f32[3]{1}
  %other = graph.materialize %across : f32[3]{1}
  return %first, %other
}
# CHECK: @slice_of_a_part
# CHECK-NEXT: %2 = graph.pad %1
# CHECK-NEXT: %3 = graph.slice %2
# CHECK-NEXT: graph.materialize %1
