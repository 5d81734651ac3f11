#include "check.h"

int main() {
  for (const auto& [name, run] : all_tests) {
    std::printf("%s\n", name);
    std::fflush(stdout);
    run();
  }
  std::printf("%zu native tests passed\n", all_tests.size());
  return all_tests.empty() ? 1 : 0;
}
