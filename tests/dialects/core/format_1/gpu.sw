stepwell 1

tile.kernel @map_2f65d06b (%0: i64[2, 150]{150, 1}, %1: f16[9, 64]{64, 1}, %2: f16[2, 150, 64]{9600, 64, 1}) grid(i0_block < 150) {settled = [0, 1], schedule = {target = sm_90, grid = [i0, i1], tile = {i1: 64, i0: 2}}} {
  tile.axis i0 < 2 {layout = [(thread, 2, 16)]}
  tile.axis i1 < 64 {layout = [(thread, 16, 1), (register, 4, 1)]}
  gpu.start_next
  %3 = tile.load %0[i0 + 2*i0_block] : i64<i0>
  gpu.await_previous
  bind %3 as t0 < 9
  %4 = tile.load %1[i1 + 64*t0] {along = i1, run = 4} : f16<i0, i1>
  tile.store %2[64*i0 + 128*i0_block + i1], %4 {along = i1, run = 4}
}

tile.kernel @contract_erf_ce4325f8 (%0: f16[2, 150, 64]{9600, 64, 1}, %1: f16[64, 64, 3]{192, 3, 1}, %2: f16[2, 64, 150]{9600, 1, 64}) grid(i1_block < 5, i0_block < 4) {settled = [1], schedule = {target = sm_90, grid = [i1, i0], tile = {k1: 64, i1: 64, i0: 16}, rows = i1, warps = 4, stages = 8, occupancy = 2, resident_blocks = 132}} {
  tile.axis k1_copy1 < 64 {layout = [(thread, 8, 1), (register, 8, 1)]}
  tile.axis i1_copy < 64 {layout = [(register, 4, 1), (thread, 16, 8)]}
  tile.axis k1_copy < 64 {layout = [(register, 8, 1), (thread, 8, 16)]}
  tile.axis i0_copy < 16 {layout = [(thread, 16, 1)]}
  tile.axis i0 < 16 {layout = [(register, 2, 1), (thread, 4, 1), (register, 2, 1)]}
  tile.axis i1 < 64 {layout = [(thread, 4, 32), (register, 2, 1), (thread, 8, 4)]}
  tile.axis k1 < 64 {layout = [(register, 64, 1)]}
  %3 = gpu.tensor_map %2 {sizes = [64, 300], strides = [1, 64], box = [16, 64]} : tensor_map
  %4 = gpu.shared {slots = 3, offset = 0} : shared<f16, i0, k1>
  %5 = gpu.shared {slots = 3, offset = 6144} : shared<f16, i1, k1>
  %6 = gpu.mbarriers {count = 3, arrivals = 132, offset = 32768} : mbarriers
  %7 = gpu.mbarriers {count = 3, arrivals = 4, offset = 32792} : mbarriers
  %8 = gpu.shared {offset = 30720} : shared<f16, i1, i0>
  gpu.barrier
  gpu.start_next
  gpu.role {first_warp = 4, warps = 4} {
    gpu.await_previous
    %9 = gpu.counter : counter
    tile.for k0_tile < 3 {
      %10 = tile.load %1[3072*i0_block + 192*i0_copy + k0_tile + 3*k1_copy] : f16<i0_copy, k1_copy>
      gpu.count %9 as turn < 6
      %11 = gpu.slot %4[turn % 3] : shared<f16, i0, k1>
      %12 = gpu.slot %5[turn % 3] : shared<f16, i1, k1>
      gpu.wait %7[turn % 3] parity -(turn // 3) + 1
      gpu.write %11[i0_copy, k1_copy], %10
      gpu.copy_async %0[4096*i1_block + 64*i1_copy + 64*k0_tile + k1_copy1 - 64] -> %12[i1_copy, k1_copy1] if 0 <= (64*i1_block + i1_copy) % 150 + k0_tile - 1 < 150, 64*i1_block + i1_copy < 300 {along = k1_copy1, run = 8}
      gpu.arrive_after_copies %6[turn % 3]
      gpu.fence
      gpu.arrive %6[turn % 3]
    }
  }
  gpu.role {first_warp = 0, warps = 4} {
    gpu.await_previous
    %13 = gpu.counter : counter
    %14 = const 0.0 : f32<i0, i1>
    %15 = gpu.accumulator %14 : pending f32<i0, i1>
    %16 = tile.for k0_tile < 3 from(%15) carry(%17: pending f32<i0, i1>) : pending f32<i0, i1> {
      gpu.count %13 as turn1 < 6
      %18 = gpu.slot %4[turn1 % 3] : shared<f16, i0, k1>
      %19 = gpu.slot %5[turn1 % 3] : shared<f16, i1, k1>
      gpu.wait %6[turn1 % 3] parity turn1 // 3
      gpu.fence
      %20 = gpu.wgmma %19, %18, %17 : pending f32<i0, i1>
      gpu.wgmma_wait 1
      gpu.arrive %7[(turn1 + 2) % 3] if 0 <= k0_tile - 1 < 3
      yield %20
    }
    %21 = gpu.wgmma_result %16 : f32<i0, i1>
    gpu.count %13 as turn2 < 6 {step = 0}
    gpu.arrive %7[(turn2 + 2) % 3]
    %22 = cast %21 to f16 : f16<i0, i1>
    %23 = cast %22 to f32 : f32<i0, i1>
    %24 = const 0.5 : f32
    %25 = mul %23, %24 : f32<i0, i1>
    %26 = const 0.7071067690849304 : f32
    %27 = mul %23, %26 : f32<i0, i1>
    %28 = erf %27 : f32<i0, i1>
    %29 = const 1.0 : f32
    %30 = add %28, %29 : f32<i0, i1>
    %31 = mul %25, %30 : f32<i0, i1>
    %32 = cast %31 to f16 : f16<i0, i1>
    gpu.write %8[i1, i0], %32 {along = i0, run = 2}
    gpu.fence
    gpu.barrier
    gpu.tma_store %8 -> %3[16*i0_block, 64*i1_block]
    gpu.tma_drain
  }
}

tile.kernel @reduce_rsqrt_e7aede19 (%0: f16[2, 64, 150]{9600, 1, 64}, %1: f16[2, 150, 64]{9600, 64, 1}) grid(i0_block < 150) {schedule = {target = sm_90, grid = [i0], tile = {k0: 64, i0: 2}}} {
  tile.axis i0 < 2 {layout = [(thread, 2, 16)]}
  tile.axis k0 < 64 {layout = [(thread, 16, 1), (register, 4, 1)]}
  gpu.start_next
  gpu.await_previous
  %2 = tile.load %0[64*i0 + 128*i0_block + k0] {along = k0, run = 4} : f16<i0, k0>
  %3 = cast %2 to f32 : f32<i0, k0>
  %4 = const 0.0 : f32<i0>
  %5 = tile.reduce add %3 over k0 : f32<i0>
  %6 = add %4, %5 : f32<i0>
  %7 = const 64.0 : f32
  %8 = div %6, %7 : f32<i0>
  %9 = sub %3, %8 : f32<i0, k0>
  %10 = mul %9, %9 : f32<i0, k0>
  %11 = tile.reduce add %10 over k0 : f32<i0>
  %12 = add %4, %11 : f32<i0>
  %13 = div %12, %7 : f32<i0>
  %14 = const 9.999999747378752e-06 : f32
  %15 = add %13, %14 : f32<i0>
  %16 = rsqrt %15 : f32<i0>
  %17 = mul %9, %16 : f32<i0, k0>
  %18 = cast %17 to f16 : f16<i0, k0>
  tile.store %1[64*i0 + 128*i0_block + k0], %18 {along = k0, run = 4}
}

tile.kernel @contract_d72e5233 (%0: f16[2, 150, 64]{9600, 64, 1}, %1: f16[64, 64]{64, 1}, %2: f16[300, 64]{64, 1}) grid(i0_block < 5, i1_block < 4) {settled = [1], schedule = {target = sm_90, grid = [i0, i1], tile = {k0: 64, i0: 64, i1: 16}, rows = i0, warps = 4, stages = 8, occupancy = 2, resident_blocks = 132}} {
  tile.axis i0 < 64 {layout = [(thread, 4, 32), (register, 2, 1), (thread, 8, 4)]}
  tile.axis i1 < 16 {layout = [(register, 2, 1), (thread, 4, 1), (register, 2, 1)]}
  tile.axis k0 < 64 {layout = [(register, 64, 1)]}
  %3 = gpu.tensor_map %0 {sizes = [64, 300], strides = [1, 64], box = [64, 64]} : tensor_map
  %4 = gpu.tensor_map %1 {sizes = [64, 64], strides = [1, 64], box = [16, 64]} : tensor_map
  %5 = gpu.tensor_map %2 {sizes = [64, 300], strides = [1, 64], box = [16, 64]} : tensor_map
  %6 = gpu.shared {offset = 0} : shared<f16, i0, k0>
  %7 = gpu.mbarriers {count = 1, arrivals = 1, offset = 12288} : mbarriers
  %8 = gpu.shared {offset = 8192} : shared<f16, k0, i1>
  %9 = gpu.mbarriers {count = 1, arrivals = 1, offset = 12296} : mbarriers
  %10 = gpu.shared {offset = 10240} : shared<f16, i0, i1>
  gpu.barrier
  gpu.start_next
  gpu.await_previous
  %11 = gpu.counter : counter
  %12 = gpu.counter : counter
  %13 = const 0.0 : f32<i0, i1>
  gpu.count %12 as turn < 2
  gpu.expect %7[0] bytes 8192
  gpu.tma_load %3[0, 64*i0_block] -> %6 signal %7[0]
  gpu.count %11 as turn1 < 2
  gpu.expect %9[0] bytes 2048
  gpu.tma_load %4[16*i1_block, 0] -> %8 signal %9[0]
  %14 = gpu.accumulator %13 : pending f32<i0, i1>
  gpu.wait %7[0] parity turn
  gpu.wait %9[0] parity turn1
  %15 = gpu.wgmma %6, %8, %14 : pending f32<i0, i1>
  %16 = gpu.wgmma_result %15 : f32<i0, i1>
  %17 = cast %16 to f16 : f16<i0, i1>
  gpu.write %10[i0, i1], %17 {along = i1, run = 2}
  gpu.fence
  gpu.barrier
  gpu.tma_store %10 -> %5[16*i1_block, 64*i0_block]
  gpu.tma_drain
}

tile.kernel @map_e62114b6 (%0: i64[2, 150]{150, 1}, %1: f16[300, 64]{64, 1}, %2: f16[9, 64]{64, 1}) {settled = [0], schedule = {target = sm_90, grid = [i0], tile = {i0: 64}}} {
  tile.axis i0 < 64 {layout = [(thread, 32, 1), (register, 2, 1)]}
  gpu.start_next
  %3 = tile.load %0[0] : i64
  gpu.await_previous
  bind %3 as t0 < 9
  %4 = tile.load %1[i0] {along = i0, run = 2} : f16<i0>
  tile.store %2[i0 + 64*t0], %4 {along = i0, run = 2}
}

tile.kernel @contract_contract_exp2_flush_4501d9bb (%0: f16[300, 64]{64, 1}, %1: f16[2, 1, 150, 64]{9600, 9600, 64, 1}) grid(i0_block < 2, i1_block < 3) {schedule = {target = sm_90, grid = [i0, i1, i2], tile = {k1: 64, k0: 64, i2: 64, i1: 64}, rows = i1, warps = 4, stages = 2}} {
  tile.axis i1 < 64 {layout = [(thread, 4, 32), (register, 2, 1), (thread, 8, 4)]}
  tile.axis k0 < 64 {layout = [(register, 8, 1), (thread, 4, 1), (register, 2, 1)]}
  tile.axis k1 < 64 {layout = [(register, 64, 1)]}
  tile.axis i2 < 64 {layout = [(register, 8, 1), (thread, 4, 1), (register, 2, 1)]}
  %2 = gpu.tensor_map %0 {sizes = [64, 150, 2], strides = [1, 64, 9600], box = [64, 64]} : tensor_map
  %3 = gpu.tensor_map %1 {sizes = [64, 150, 2], strides = [1, 64, 9600], box = [64, 64]} : tensor_map
  %4 = gpu.shared {offset = 0} : shared<f16, i1, k1>
  %5 = gpu.mbarriers {count = 1, arrivals = 1, offset = 49152} : mbarriers
  %6 = gpu.mbarriers {count = 1, arrivals = 4, offset = 49160} : mbarriers
  %7 = gpu.shared {slots = 2, offset = 8192} : shared<f16, k0, k1>
  %8 = gpu.mbarriers {count = 2, arrivals = 1, offset = 49168} : mbarriers
  %9 = gpu.mbarriers {count = 2, arrivals = 4, offset = 49184} : mbarriers
  %10 = gpu.shared {slots = 2, offset = 24576} : shared<f16, k0, i2>
  %11 = gpu.mbarriers {count = 2, arrivals = 1, offset = 49200} : mbarriers
  %12 = gpu.mbarriers {count = 2, arrivals = 4, offset = 49216} : mbarriers
  %13 = gpu.shared {offset = 40960} : shared<f16, i1, i2>
  gpu.barrier
  gpu.start_next
  gpu.role {first_warp = 4, warps = 1} {
    gpu.await_previous
    %14 = gpu.counter : counter
    %15 = gpu.counter : counter
    %16 = gpu.counter : counter
    gpu.count %16 as turn < 2
    %17 = gpu.slot %4[0] : shared<f16, i1, k1>
    gpu.wait %6[0] parity -turn + 1
    gpu.expect %5[0] bytes 8192
    gpu.tma_load %2[0, 64*i1_block, i0_block] -> %17 signal %5[0]
    tile.for k0_tile < (min(64*i1_block + 64, 150) + 63) // 64 {
      gpu.count %15 as turn1 < 4
      %18 = gpu.slot %7[turn1 % 2] : shared<f16, k0, k1>
      gpu.wait %9[turn1 % 2] parity -(turn1 // 2) + 1
      gpu.expect %8[turn1 % 2] bytes 8192
      gpu.tma_load %2[0, 64*k0_tile, i0_block] -> %18 signal %8[turn1 % 2]
      gpu.count %14 as turn2 < 4
      %19 = gpu.slot %10[turn2 % 2] : shared<f16, k0, i2>
      gpu.wait %12[turn2 % 2] parity -(turn2 // 2) + 1
      gpu.expect %11[turn2 % 2] bytes 8192
      gpu.tma_load %2[0, 64*k0_tile, i0_block] -> %19 signal %11[turn2 % 2]
    }
  }
  gpu.role {first_warp = 0, warps = 4} {
    gpu.await_previous
    %20 = gpu.counter : counter
    %21 = gpu.counter : counter
    %22 = gpu.counter : counter
    %23 = const -3.4028234663852886e+38 : f32<i1>
    %24 = const 0.0 : f32<i1>
    %25 = const 0.0 : f32<i1, i2>
    %26 = const 0.0 : f32<i1, k0>
    %27 = const 0.1803368777036667 : f32
    %28 = const -inf : f32
    gpu.count %22 as turn3 < 2
    %29 = gpu.slot %4[0] : shared<f16, i1, k1>
    gpu.wait %5[0] parity turn3
    %30, %31, %32 = tile.for k0_tile < (min(64*i1_block + 64, 150) + 63) // 64 from(%23, %24, %25) carry(%33: f32<i1>, %34: f32<i1>, %35: f32<i1, i2>) : f32<i1>, f32<i1>, f32<i1, i2> {
      %36 = gpu.accumulator %26 : pending f32<i1, k0>
      gpu.count %21 as turn4 < 4
      %37 = gpu.slot %7[turn4 % 2] : shared<f16, k0, k1>
      gpu.wait %8[turn4 % 2] parity turn4 // 2
      %38 = gpu.wgmma %29, %37, %36 : pending f32<i1, k0>
      %39 = gpu.wgmma_result %38 : f32<i1, k0>
      gpu.arrive %9[turn4 % 2]
      %40 = mul %39, %27 : f32<i1, k0>
      %41 = masked %40 if k0 + 64*k0_tile < i1 + 64*i1_block + 1, k0 + 64*k0_tile < 150 else %28 : f32<i1, k0>
      %42 = tile.reduce max %41 over k0 : f32<i1>
      %43 = max %33, %42 : f32<i1>
      %44 = sub %33, %43 : f32<i1>
      %45 = exp2_flush %44 : f32<i1>
      %46 = mul %34, %45 : f32<i1>
      %47 = sub %41, %43 : f32<i1, k0>
      %48 = exp2_flush %47 : f32<i1, k0>
      %49 = tile.reduce add %48 over k0 : f32<i1>
      %50 = add %46, %49 : f32<i1>
      %51 = mul %35, %45 : f32<i1, i2>
      %52 = cast %48 to f16 : f16<i1, k0>
      %53 = gpu.accumulator %51 : pending f32<i1, i2>
      gpu.count %20 as turn5 < 4
      %54 = gpu.slot %10[turn5 % 2] : shared<f16, k0, i2>
      gpu.wait %11[turn5 % 2] parity turn5 // 2
      %55 = gpu.wgmma %52, %54, %53 : pending f32<i1, i2>
      %56 = gpu.wgmma_result %55 : f32<i1, i2>
      gpu.arrive %12[turn5 % 2]
      yield %43, %50, %56
    }
    gpu.arrive %6[0]
    %57 = const 1.0 : f32
    %58 = div %57, %31 : f32<i1>
    %59 = const 0.0 : f32
    %60 = eq %31, %59 : bool<i1>
    %61 = select %60, %59, %58 : f32<i1>
    %62 = mul %32, %61 : f32<i1, i2>
    %63 = cast %62 to f16 : f16<i1, i2>
    gpu.write %13[i1, i2], %63 {along = i2, run = 2}
    gpu.fence
    gpu.barrier
    gpu.tma_store %13 -> %3[0, 64*i1_block, i0_block]
    gpu.tma_drain
  }
}

tile.kernel @scan_0a14736d (%0: f16[2, 1, 150, 64]{9600, 9600, 64, 1}, %1: f32[2, 1, 150, 64]{9600, 9600, 64, 1}) grid(i0_block < 75) {schedule = {target = sm_90, grid = [i0], tile = {i1: 32, i0: 4}}} {
  tile.axis i0 < 4 {layout = [(register, 4, 1)]}
  tile.axis i1 < 32 {layout = [(thread, 32, 1)]}
  gpu.start_next
  gpu.await_previous
  %2 = const 0.0 : f64<i0>
  %3 = tile.for i1_tile < 2 from(%2) carry(%4: f64<i0>) : f64<i0> {
    %5 = tile.load %0[64*i0 + 256*i0_block + i1 + 32*i1_tile] : f16<i0, i1>
    %6 = cast %5 to f64 : f64<i0, i1>
    %7 = tile.scan add %6 along i1 : f64<i0, i1>
    %8 = tile.reduce add %6 over i1 : f64<i0>
    %9 = add %4, %7 : f64<i0, i1>
    %10 = add %4, %8 : f64<i0>
    %11 = cast %9 to f32 : f32<i0, i1>
    tile.store %1[64*i0 + 256*i0_block + i1 + 32*i1_tile], %11
    yield %10
  }
}

tile.kernel @map_fcee7ff3 (%0: f16[9, 64]{64, 1}, %1: f32[9, 64]{64, 1}) grid(i0_block < 5) {schedule = {target = sm_90, grid = [i0], tile = {i0: 128}}} {
  tile.axis i0 < 128 {layout = [(thread, 32, 1), (register, 4, 1)]}
  gpu.start_next
  gpu.await_previous
  %2 = tile.load %0[i0 + 128*i0_block] within i0 + 128*i0_block < 576 {along = i0, run = 4} : f16<i0>
  %3 = cast %2 to f32 : f32<i0>
  tile.store %1[i0 + 128*i0_block], %3 if i0 + 128*i0_block < 576 {along = i0, run = 4}
}

tile.kernel @map_0519cc57 (%0: f32[2, 1, 150, 64]{9600, 9600, 64, 1}, %1: f16[2, 1, 150, 64]{9600, 9600, 64, 1}) grid(i0_block < 150) {settled = [0], schedule = {target = sm_90, grid = [i0], tile = {i0: 128}}} {
  tile.axis i0 < 128 {layout = [(thread, 32, 1), (register, 4, 1)]}
  gpu.start_next
  %2 = tile.load %0[i0 + 128*i0_block] {along = i0, run = 4} : f32<i0>
  gpu.await_previous
  %3 = cast %2 to f16 : f16<i0>
  tile.store %1[i0 + 128*i0_block], %3 {along = i0, run = 4}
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
