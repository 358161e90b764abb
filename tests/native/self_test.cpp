// Checks every tier that the processor runs against scalar code, with no Python, so that it can run
// on an emulated processor. It prints the tiers that passed, and a digest of their codes.
// With --brief it takes fewer values, for emulators that are slow.
#include "adamw_checks.h"
#include "codec_checks.h"
#include "matmul_checks.h"

using namespace lowp;

int main(int count, char** arguments) {
  const bool brief = count > 1 && arguments[1] == std::string("--brief");
  if (!brief) check_every_input();
  check_every_code();
  check_shapes(brief);
  check_every_code_in_products();
  check_few_rows();
  check_tiles();
  check_layouts();
  for (DType param : kFloatTypes) {
    for (DType grad : kFloatTypes) check_adamw(param, grad, DType::kCodes);
    check_adamw(param, param, DType::kFloat32);
  }
  for (const std::string& tier : supported_tiers()) std::printf("%s ", tier.c_str());
  std::printf("%016llx\n", static_cast<unsigned long long>(digest_of_codes));
}
