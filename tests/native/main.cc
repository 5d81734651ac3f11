// Runs each test in a process of its own, so that a failure or a sanitizer's report ends only that
// test. With an argument, it runs only the tests whose names contain that text.
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "check.h"

namespace {

// Returns the exit status of the test's process, or -1 if a signal ended it.
int run_in_child(void (*test)()) {
  const pid_t child = fork();
  if (child == 0) {
    has_checked = false;
    test();
    if (!has_checked) std::printf("  the test checked nothing\n");
    std::exit(has_checked ? 0 : 1);  // not _exit: the sanitizers report at exit
  }
  int status = 0;
  CHECK(child > 0 && waitpid(child, &status, 0) == child);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  std::printf("  ended by signal: %s\n", strsignal(WTERMSIG(status)));
  return -1;
}

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // or a forked process would repeat buffered output
  const char* ci = std::getenv("CI");
  const bool may_skip = ci == nullptr || *ci == '\0';
  int passed = 0;
  int failed = 0;
  int skipped = 0;
  for (const auto& [name, test] : all_tests) {
    if (argc > 1 && std::strstr(name, argv[1]) == nullptr) continue;
    std::printf("%s\n", name);
    const int status = run_in_child(test);
    if (status == 0) {
      ++passed;
    } else if (status == kSkippedStatus && may_skip) {
      std::printf("  SKIPPED\n");
      ++skipped;
    } else {
      std::printf(status == kSkippedStatus ? "  FAILED: no test may skip when CI is set\n"
                                           : "  FAILED\n");
      ++failed;
    }
  }
  std::printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
  return failed == 0 && passed + skipped > 0 ? 0 : 1;
}
