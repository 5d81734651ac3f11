// A stand-in for the CUDA driver, which lets the copy and fence logic be tested without a GPU.
// It proves nothing about a GPU: it is our reading of the documentation, and runs no kernel.
//
// Queued work is done only when its stream, or an event after it, is waited for, or when a test
// says so. A missing fence therefore gives a wrong answer every time.
//
// It is native, and never calls Python, because its callers hold locks with and without the GIL.
#include "api.h"
#include "arrays.h"
#include "controls.h"
