// The driver's result codes, and the exception for a use that its documentation forbids.
#pragma once

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kCaptureUnsupported = 900,
  kUnknown = 999,
};

// Fails the test that is running, even if the caller ignores the result.
struct Misuse {
  Result result;
  const char* what;
};

inline void require(bool holds, Result result, const char* what) {
  if (!holds) throw Misuse{result, what};
}
