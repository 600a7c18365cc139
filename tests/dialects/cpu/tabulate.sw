stepwell 1
# PASS: tabulate-nibbles

tile.kernel @f (%w: u8[32]{1}, %s: f32[1]{1}, %x: bf16[32]{1}, %y: f32[32]{1}) {schedule = {target = cpu, deferred = [k], lanes = {k: 32}}} {
  tile.axis k < 32
  %zero = const 0 : f32<k>
  %bits = const 15 : u8
  %0 = tile.load %w[k] : u8<k>
  %code = and %0, %bits
  %1 = cast %code to f32
  %scale = tile.load %s[0] : f32
  %2 = mul %1, %scale
  %weight = cast %2 to bf16
  %3 = tile.load %x[k] : bf16<k>
  %sum = tile.dot %3, %weight, %zero
  tile.store %y[k], %sum
}
# CHECK: index entry
# CHECK: to bf16 : bf16<entry>
# CHECK-NEXT: tile.lookup
# CHECK-NEXT: tile.dot
