// A minimal test framework: TEST(name) { CHECK(condition); }, and SKIP(reason).
#pragma once

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

inline std::vector<std::pair<const char*, void (*)()>> all_tests;

// The exit status of a test's process after SKIP.
inline constexpr int kSkippedStatus = 77;

// A test fails unless it evaluates at least one CHECK on its main thread.
inline thread_local bool has_checked = false;

#define TEST(name)                                                              \
  static void name();                                                           \
  static const bool name##_added = (all_tests.emplace_back(#name, name), true); \
  static void name()

#define CHECK(condition)                                                           \
  do {                                                                             \
    has_checked = true;                                                            \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                \
    }                                                                              \
  } while (false)

// Ends a test that this machine cannot run. It counts as a failure if the variable CI is set.
#define SKIP(reason)                           \
  do {                                         \
    std::printf("  cannot run: %s\n", reason); \
    std::exit(kSkippedStatus);                 \
  } while (false)
