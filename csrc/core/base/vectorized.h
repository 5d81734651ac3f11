// vectorized(f) runs a copy of f that was compiled for AVX2 if the CPU has it, and the baseline
// copy otherwise.
#pragma once

namespace servecore {

#ifdef __x86_64__
template <class Loops>
[[gnu::target("avx2"), gnu::flatten]] auto with_avx2(Loops loops) {
  return loops();
}
#endif

template <class Loops>
auto vectorized(Loops loops) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(loops);
#endif
  return loops();
}

}  // namespace servecore
