#include "cpu/tiers.h"

#include <atomic>
#include <stdexcept>

#ifdef LOWP_X86_TIERS
#include <cpuid.h>
#endif

namespace lowp {
namespace {

struct Tier {
  const char* name;
  const Kernels* kernels;
};

std::vector<Tier> detect_tiers() {
  std::vector<Tier> found = {{"portable", &kPortableKernels}};
#ifdef LOWP_NEON_TIER
  // Advanced SIMD is all that it needs, and the AArch64 calling convention already requires that.
  found.push_back({"neon", &kNeonKernels});
#endif
#ifdef LOWP_X86_TIERS
  // These builtins also check that the operating system saves the wider registers.
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", &kAvx2Kernels});
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back({"avx512bw", &kAvx512BwKernels});
  if (__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16")) {
    found.push_back({"avx512", &kAvx512Kernels});
  }
#endif
  return found;
}

const std::vector<Tier> tiers = detect_tiers();
std::atomic<const Tier*> current{&tiers.back()};

}  // namespace

std::vector<std::string> supported_tiers() {
  std::vector<std::string> names;
  for (const Tier& tier : tiers) names.push_back(tier.name);
  return names;
}

std::string current_tier() { return current.load()->name; }

void set_tier(const std::string& name) {
  for (const Tier& tier : tiers) {
    if (name == tier.name) return current.store(&tier);
  }
  throw std::invalid_argument("this processor cannot run the tier '" + name + "'");
}

const Kernels& current_kernels() { return *current.load()->kernels; }

bool has_vnni() {
#ifdef LOWP_X86_TIERS
  return current_kernels().float32.lanes == 16 && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

}  // namespace lowp
