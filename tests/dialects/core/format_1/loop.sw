stepwell 1

loop.kernel @map_2f65d06b (%0: i64[2, 150]{150, 1}, %1: f16[9, 64]{64, 1}, %2: f16[2, 150, 64]{9600, 64, 1}) {settled = [0, 1], schedule = {target = sm_90, grid = [i0, i1], tile = {i1: 64, i0: 2}}} {
  %3 = loop.stage parallel(i0 < 300, i1 < 64) : f16<i0, i1> {
    %4 = loop.load %0[i0 // 150, i0 % 150] : i64
    bind %4 as t0 < 9
    %5 = loop.load %1[t0, i1] : f16
    yield %5
  }
  loop.stage parallel(i0 < 300, i1 < 64) {
    %6 = loop.read %3 : f16
    loop.store %2[i0 // 150, i0 % 150, i1], %6
  }
}

loop.kernel @contract_erf_ce4325f8 (%0: f16[2, 150, 64]{9600, 64, 1}, %1: f16[64, 64, 3]{192, 3, 1}, %2: f16[2, 64, 150]{9600, 1, 64}) {settled = [1], schedule = {target = sm_90, grid = [i1, i0], tile = {k1: 64, i1: 64, i0: 16}, rows = i1, warps = 4, stages = 8, occupancy = 2, resident_blocks = 132}} {
  %3 = loop.stage parallel(i0 < 64, i1 < 300) reduce(k0 < 3, k1 < 64) with add : f32<i0, i1> {
    %4 = loop.load %0[i1 // 150, i1 % 150 + k0 - 1, k1] if 0 <= i1 % 150 + k0 - 1 < 150 : f16
    %5 = const 0.0 : f16
    %6 = masked %4 if 0 <= i1 % 150 + k0 - 1 < 150 else %5 : f16
    %7 = loop.load %1[i0, k1, k0] : f16
    %8 = cast %7 to f32 : f32
    %9 = cast %6 to f32 : f32
    %10 = mul %8, %9 : f32
    yield %10
  }
  %11 = loop.stage parallel(i0 < 64, i1 < 300) : f16<i0, i1> {
    %12 = loop.read %3 : f32
    %13 = cast %12 to f16 : f16
    yield %13
  }
  %14 = loop.stage parallel(i0 < 64, i1 < 300) : f16<i0, i1> {
    %15 = loop.read %11 : f16
    %16 = cast %15 to f32 : f32
    %17 = const 0.5 : f32
    %18 = mul %16, %17 : f32
    %19 = const 0.7071067690849304 : f32
    %20 = mul %16, %19 : f32
    %21 = erf %20 : f32
    %22 = const 1.0 : f32
    %23 = add %21, %22 : f32
    %24 = mul %18, %23 : f32
    %25 = cast %24 to f16 : f16
    yield %25
  }
  loop.stage parallel(i0 < 64, i1 < 300) {
    %26 = loop.read %14 : f16
    loop.store %2[i1 // 150, i0, i1 % 150], %26
  }
}

loop.kernel @reduce_rsqrt_e7aede19 (%0: f16[2, 64, 150]{9600, 1, 64}, %1: f16[2, 150, 64]{9600, 64, 1}) {schedule = {target = sm_90, grid = [i0], tile = {k0: 64, i0: 2}}} {
  %2 = loop.stage parallel(i0 < 300) reduce(k0 < 64) with add : f32<i0> {
    %3 = loop.load %0[i0 // 150, k0, i0 % 150] : f16
    %4 = cast %3 to f32 : f32
    yield %4
  }
  %5 = loop.stage parallel(i0 < 300) : f32<i0> {
    %6 = loop.read %2 : f32
    %7 = const 64.0 : f32
    %8 = div %6, %7 : f32
    yield %8
  }
  %9 = loop.stage parallel(i0 < 300) reduce(k0 < 64) with add : f32<i0> {
    %10 = loop.load %0[i0 // 150, k0, i0 % 150] : f16
    %11 = cast %10 to f32 : f32
    %12 = loop.read %5 : f32
    %13 = sub %11, %12 : f32
    %14 = mul %13, %13 : f32
    yield %14
  }
  %15 = loop.stage parallel(i0 < 300) : f32<i0> {
    %16 = loop.read %9 : f32
    %17 = const 64.0 : f32
    %18 = div %16, %17 : f32
    yield %18
  }
  %19 = loop.stage parallel(i0 < 300, k0 < 64) : f16<i0, k0> {
    %20 = loop.load %0[i0 // 150, k0, i0 % 150] : f16
    %21 = cast %20 to f32 : f32
    %22 = loop.read %5 : f32
    %23 = sub %21, %22 : f32
    %24 = loop.read %15 : f32
    %25 = const 9.999999747378752e-06 : f32
    %26 = add %24, %25 : f32
    %27 = rsqrt %26 : f32
    %28 = mul %23, %27 : f32
    %29 = cast %28 to f16 : f16
    yield %29
  }
  loop.stage parallel(i0 < 300, k0 < 64) {
    %30 = loop.read %19 : f16
    loop.store %1[i0 // 150, i0 % 150, k0], %30
  }
}

loop.kernel @contract_d72e5233 (%0: f16[2, 150, 64]{9600, 64, 1}, %1: f16[64, 64]{64, 1}, %2: f16[300, 64]{64, 1}) {settled = [1], schedule = {target = sm_90, grid = [i0, i1], tile = {k0: 64, i0: 64, i1: 16}, rows = i0, warps = 4, stages = 8, occupancy = 2, resident_blocks = 132}} {
  %3 = loop.stage parallel(i0 < 300, i1 < 64) reduce(k0 < 64) with add : f32<i0, i1> {
    %4 = loop.load %0[i0 // 150, i0 % 150, k0] : f16
    %5 = loop.load %1[k0, i1] : f16
    %6 = cast %4 to f32 : f32
    %7 = cast %5 to f32 : f32
    %8 = mul %6, %7 : f32
    yield %8
  }
  %9 = loop.stage parallel(i0 < 300, i1 < 64) : f16<i0, i1> {
    %10 = loop.read %3 : f32
    %11 = cast %10 to f16 : f16
    yield %11
  }
  loop.stage parallel(i0 < 300, i1 < 64) {
    %12 = loop.read %9 : f16
    loop.store %2[i0, i1], %12
  }
}

loop.kernel @map_e62114b6 (%0: i64[2, 150]{150, 1}, %1: f16[300, 64]{64, 1}, %2: f16[9, 64]{64, 1}) {settled = [0], schedule = {target = sm_90, grid = [i0], tile = {i0: 64}}} {
  loop.stage parallel(i0 < 64) {
    %3 = loop.load %0[0, 0] : i64
    bind %3 as t0 < 9
    %4 = loop.load %1[0, i0] : f16
    loop.store %2[t0, i0], %4
  }
}

loop.kernel @contract_contract_exp2_flush_4501d9bb (%0: f16[300, 64]{64, 1}, %1: f16[2, 1, 150, 64]{9600, 9600, 64, 1}) {schedule = {target = sm_90, grid = [i0, i1, i2], tile = {k1: 64, k0: 64, i2: 64, i1: 64}, rows = i1, warps = 4, stages = 2}} {
  %2 = loop.stage parallel(i0 < 2, i1 < 150, k0 < 150) reduce(k1 < 64) with add : f32<i0, i1, k0> {
    %3 = loop.load %0[150*i0 + i1, k1] : f16
    %4 = loop.load %0[150*i0 + k0, k1] : f16
    %5 = cast %3 to f32 : f32
    %6 = cast %4 to f32 : f32
    %7 = mul %5, %6 : f32
    yield %7
  }
  %8 = loop.stage parallel(i0 < 2, i1 < 150, k0 < 150) : f32<i0, i1, k0> {
    %9 = loop.read %2 : f32
    %10 = const 0.1803368777036667 : f32
    %11 = mul %9, %10 : f32
    yield %11
  }
  %12 = loop.stage parallel(i0 < 2, i1 < 150) reduce(k0 < 150) with max if k0 < i1 + 1 {initial = -3.4028234663852886e+38} : f32<i0, i1> {
    %13 = loop.read %8 : f32
    yield %13
  }
  %14 = loop.stage parallel(i0 < 2, i1 < 150, k0 < 150) : f32<i0, i1, k0> {
    %15 = loop.read %8 : f32
    %16 = loop.read %12 : f32
    %17 = sub %15, %16 : f32
    %18 = exp2_flush %17 : f32
    yield %18
  }
  %19 = loop.stage parallel(i0 < 2, i1 < 150) reduce(k0 < 150) with add if k0 < i1 + 1 rescaled by %12 : f32<i0, i1> {
    %20 = loop.read %14 : f32
    yield %20
  }
  %21 = loop.stage parallel(i0 < 2, i1 < 150, i2 < 64) reduce(k0 < 150) with add if k0 < i1 + 1 rescaled by %12 : f32<i0, i1, i2> {
    %22 = loop.read %14 : f32
    %23 = cast %22 to f16 : f16
    %24 = loop.load %0[150*i0 + k0, i2] : f16
    %25 = cast %23 to f32 : f32
    %26 = cast %24 to f32 : f32
    %27 = mul %25, %26 : f32
    yield %27
  }
  %28 = loop.stage parallel(i0 < 2, i1 < 150, i2 < 64) : f32<i0, i1, i2> {
    %29 = loop.read %19 : f32
    %30 = const 1.0 : f32
    %31 = div %30, %29 : f32
    %32 = loop.read %21 : f32
    %33 = const 0.0 : f32
    %34 = eq %29, %33 : bool
    %35 = select %34, %33, %31 : f32
    %36 = mul %32, %35 : f32
    yield %36
  }
  %37 = loop.stage parallel(i0 < 2, i1 < 150, i2 < 64) : f16<i0, i1, i2> {
    %38 = loop.read %28 : f32
    %39 = cast %38 to f16 : f16
    yield %39
  }
  loop.stage parallel(i0 < 2, i1 < 150, i2 < 64) {
    %40 = loop.read %37 : f16
    loop.store %1[i0, 0, i1, i2], %40
  }
}

loop.kernel @scan_0a14736d (%0: f16[2, 1, 150, 64]{9600, 9600, 64, 1}, %1: f32[2, 1, 150, 64]{9600, 9600, 64, 1}) {schedule = {target = sm_90, grid = [i0], tile = {i1: 32, i0: 4}}} {
  %2 = loop.stage parallel(i0 < 300) scan(i1 < 64) with add : f64<i0, i1> {
    %3 = loop.load %0[i0 // 150, 0, i0 % 150, i1] : f16
    %4 = cast %3 to f64 : f64
    yield %4
  }
  %5 = loop.stage parallel(i0 < 300, i1 < 64) : f32<i0, i1> {
    %6 = loop.read %2 : f64
    %7 = cast %6 to f32 : f32
    yield %7
  }
  loop.stage parallel(i0 < 300, i1 < 64) {
    %8 = loop.read %5 : f32
    loop.store %1[i0 // 150, 0, i0 % 150, i1], %8
  }
}

loop.kernel @map_fcee7ff3 (%0: f16[9, 64]{64, 1}, %1: f32[9, 64]{64, 1}) {schedule = {target = sm_90, grid = [i0], tile = {i0: 128}}} {
  %2 = loop.stage parallel(i0 < 576) : f32<i0> {
    %3 = loop.load %0[i0 // 64, i0 % 64] : f16
    %4 = cast %3 to f32 : f32
    yield %4
  }
  loop.stage parallel(i0 < 576) {
    %5 = loop.read %2 : f32
    loop.store %1[i0 // 64, i0 % 64], %5
  }
}

loop.kernel @map_0519cc57 (%0: f32[2, 1, 150, 64]{9600, 9600, 64, 1}, %1: f16[2, 1, 150, 64]{9600, 9600, 64, 1}) {settled = [0], schedule = {target = sm_90, grid = [i0], tile = {i0: 128}}} {
  %2 = loop.stage parallel(i0 < 19200) : f16<i0> {
    %3 = loop.load %0[i0 // 9600, 0, (i0 % 9600) // 64, i0 % 64] : f32
    %4 = cast %3 to f16 : f16
    yield %4
  }
  loop.stage parallel(i0 < 19200) {
    %5 = loop.read %2 : f16
    loop.store %1[i0 // 9600, 0, (i0 % 9600) // 64, i0 % 64], %5
  }
}

host.program @inference (%0: i64[2, 150]{150, 1}, %1: f16[9, 64]{64, 1}, %2: f16[64, 64, 3]{192, 3, 1}, %3: f16[64, 64]{64, 1}, %4: f16[9, 64]{64, 1}) {
  %5 = host.alloc : f32[2, 1, 150, 64]{9600, 9600, 64, 1}
  %6 = host.alloc : f32[9, 64]{64, 1}
  %7 = host.arena : u8[76800]{1}
  %8 = host.alloc in %7 at 0 : f16[2, 150, 64]{9600, 64, 1}
  %9 = host.alloc in %7 at 0 : f16[2, 150, 64]{9600, 64, 1}
  %10 = host.alloc in %7 at 0 : f16[2, 1, 150, 64]{9600, 9600, 64, 1}
  %11 = host.alloc in %7 at 38400 : f16[2, 64, 150]{9600, 1, 64}
  %12 = host.alloc in %7 at 38400 : f16[300, 64]{64, 1}
  host.launch @map_2f65d06b (%0, %1, %8)
  host.launch @contract_erf_ce4325f8 (%8, %2, %11)
  host.launch @reduce_rsqrt_e7aede19 (%11, %9)
  host.launch @contract_d72e5233 (%9, %3, %12)
  host.launch @map_e62114b6 (%0, %12, %4)
  host.launch @contract_contract_exp2_flush_4501d9bb (%12, %10)
  host.launch @scan_0a14736d (%10, %5)
  host.launch @map_fcee7ff3 (%4, %6)
  %13 = host.call aten._fft_r2c.default(%6) {arguments = "input[0], [1], 0, True", source = "model.py:8"} : opaque
  %14 = host.call aten.abs.default(%13) {arguments = "input[0]", source = "model.py:8"} : f32[9, 33]{33, 1}
  %15 = host.alloc : f16[2, 1, 150, 64]{9600, 9600, 64, 1}
  host.launch @map_0519cc57 (%5, %15)
  return %15, %14
}
