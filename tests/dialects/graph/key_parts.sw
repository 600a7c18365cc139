stepwell 1
# PASS: skip-masked-tiles, cut-keys, canonicalize, cse, dead-code

graph.func @long_cache (%q: f16[16, 2, 2]{4, 2, 1}, %k: f16[16, 4096, 2]{8192, 2, 1}, %seen: bool[4096]{1}) {
  %scale = const 0.5 : f32[]
  %mask = graph.broadcast %seen : bool[16, 2, 4096]
  %result, %mass = graph.attention %q, %k, %k scale %scale mask %mask
  %out = graph.materialize %result : f32[16, 2, 2]{4, 2, 1}
  %statistic = graph.materialize %mass : f32[16, 2]{2, 1}
  return %out, %statistic
}
# CHECK: {gives_peak = true} : f32[16, 8, 2, 2]
