// A fake CUDA driver, which lets the copy and fence logic be tested without a GPU. It proves
// nothing about a real GPU: it follows our reading of the documentation, and runs no kernel code.
//
// Queued work runs only when its stream, or a later event on it, is waited for, or when a test
// asks. A missing fence therefore gives a wrong answer every time.
//
// It is written in C++, and takes no GIL, because its callers hold locks both with and without the
// GIL.
#include "api.h"
#include "arrays.h"
#include "controls.h"
