// TEST(name) { CHECK(...); } is all that these tests need of a framework.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

inline std::vector<std::pair<const char*, void (*)()>> all_tests;

#define TEST(name)                                                              \
  static void name();                                                           \
  static const bool name##_added = (all_tests.emplace_back(#name, name), true); \
  static void name()

#define CHECK(condition)                                                           \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                \
    }                                                                              \
  } while (false)
