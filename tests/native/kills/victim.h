// A forked process that runs one instruction at a time, under ptrace.
#pragma once

#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../check.h"

class Victim {
 public:
  // Runs `body` at full speed until it calls trace().
  template <class Body>
  explicit Victim(Body body) : pid_(fork()) {
    CHECK(pid_ >= 0);
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      CHECK(ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0);
      body();
      _exit(1);
    }
    CHECK(next_stop() == SIGSTOP);
  }
  Victim(const Victim&) = delete;

  ~Victim() {
    int status = 0;
    CHECK(kill(pid_, SIGKILL) == 0 && waitpid(pid_, &status, 0) == pid_);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  }

  // For the body: `steps` is what step() goes through. Never returns.
  template <class Steps>
  static void trace(Steps steps) {
    const pid_t self = getpid();
    kill(self, SIGSTOP);
    steps();
    kill(self, SIGSTOP);
  }

  // Returns false once there are no more instructions.
  bool step() {
    CHECK(ptrace(PTRACE_SINGLESTEP, pid_, nullptr, nullptr) == 0);
    const int signal = next_stop();
    CHECK(signal == SIGTRAP || signal == SIGSTOP);
    return signal == SIGTRAP;
  }

  [[nodiscard]] pid_t pid() const { return pid_; }

 private:
  int next_stop() const {
    int status = 0;
    CHECK(waitpid(pid_, &status, 0) == pid_ && WIFSTOPPED(status));
    return WSTOPSIG(status);
  }

  pid_t pid_;
};
