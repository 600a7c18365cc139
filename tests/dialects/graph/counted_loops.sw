stepwell 1
# PASS: count-loops
graph.func @below sizes(n) (%flag: bool[]{}, %i: i64[]{}, %x: f32[n]{1}) {is_region = true} {
  %limit = index n : i64[]
  %goes_on = lt %i, %limit
  graph.update %flag, %goes_on
  return
}
graph.func @step sizes(n) (%i: i64[]{}, %x: f32[n]{1}) {is_region = true} {
  %two = const 2 : i64[]
  %next = add %i, %two
  %doubled = add %x, %x
  graph.update %i, %next
  graph.update %x, %doubled
  return
}
# CHECK: graph.func @counted
# CHECK: graph.repeat n // 2 @step
graph.func @counted sizes(n) (%x: f32[n]{1}) {
  %one = const 1 : i64[]
  %i, %y = graph.while @below do @step sizes(n) from(%one, %x) () : i64[]{}, f32[n]{1}
  return %i, %y
}
# CHECK: graph.func @from_an_input
# CHECK: graph.while @below do @step
graph.func @from_an_input sizes(n) (%start: i64[]{}, %x: f32[n]{1}) {
  %i, %y = graph.while @below do @step sizes(n) from(%start, %x) () : i64[]{}, f32[n]{1}
  return %i, %y
}
