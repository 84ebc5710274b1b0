// RUN: backlit-opt %s -p to-cpu | filecheck %s --check-prefix=SIMD
// RUN: backlit-opt %s -p to-cpu -t c | filecheck %s --check-prefix=C
// RUN: backlit-opt %s -p to-cuda | filecheck %s --check-prefix=SIMT
// RUN: backlit-opt %s -p to-cuda -t cuda | filecheck %s --check-prefix=CUDA
// RUN: backlit-opt %s -p 'set-target{kind=cuda},to-cpu' | filecheck %s --check-prefix=SIMD
// RUN: not backlit-opt %s -p 'set-target{kind=cuda},autodiff,fuse,to-cpu' 2>&1 | filecheck %s --check-prefix=BOTH

// Each pipeline differentiates, fuses into one kernel, plans and lowers.
// SIMD: host.target = #host.target<cpu,
// SIMD: simd.kernel @[[KERNEL:\w+]](
// SIMD: math.cos
// SIMD: host.launch @[[KERNEL]]
// C:    void cos{{\w*}}(const u64 *table, const u64 *refs, i64 task, i64 worker)
// SIMT: host.target = #host.target<cuda,
// SIMT: simt.kernel @[[KERNEL:\w+]](
// SIMT: host.launch @[[KERNEL]]
// CUDA: extern "C" __global__ void
// CUDA-NEXT: cos{{\w*}}(
// BOTH: error: the module is already fused for cuda, not cpu
func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %s = ten.sin %x : tensor<64xf32>
  %y = ten.reduce add %s over [0] : tensor<f32>
  %dx = grad.of %y wrt %x : tensor<64xf32>
  func.return %dx : tensor<64xf32>
}
