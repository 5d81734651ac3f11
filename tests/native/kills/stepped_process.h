// A forked process that runs one instruction at a time.
//
// It is stepped with ptrace. Where a sandbox refuses that, x86-64's trap flag does the same job:
// the child gets a signal after each instruction, and its handler stops the process.
#pragma once

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>

#include "check.h"

class SteppedProcess {
 public:
#ifdef __x86_64__
  static constexpr bool kHasTrapFlag = true;
#else
  static constexpr bool kHasTrapFlag = false;
#endif

  static bool may_use_ptrace() {
    const pid_t pid = fork();
    if (pid == 0) _exit(ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0 ? 0 : 1);
    int status = 0;
    CHECK(pid > 0 && waitpid(pid, &status, 0) == pid);
    return status == 0;
  }

  static inline bool uses_ptrace = may_use_ptrace();

  // Runs `body` at full speed until it calls trace().
  template <class Body>
  explicit SteppedProcess(Body body) {
    finished() = false;
    pid_ = fork();
    CHECK(pid_ >= 0);
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      CHECK(uses_ptrace ? ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0 : handle_traps());
      body();
      _exit(1);
    }
    wait_for_stop();
  }
  SteppedProcess(const SteppedProcess&) = delete;

  ~SteppedProcess() {
    int status = 0;
    CHECK(kill(pid_, SIGKILL) == 0 && waitpid(pid_, &status, 0) == pid_);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  }

  // The child's body calls this with the code that step() is to go through. The parent kills the
  // child before it returns.
  template <class Steps>
  static void trace(Steps steps) {
    std::atomic<bool>& done = finished();
    kill(getpid(), SIGTRAP);
    steps();
    done = true;
  }

  // Returns false once there are no more instructions.
  bool step() {
    CHECK((uses_ptrace ? ptrace(PTRACE_SINGLESTEP, pid_, nullptr, nullptr) : kill(pid_, SIGCONT)) ==
          0);
    wait_for_stop();
    return !finished();
  }

  [[nodiscard]] pid_t pid() const { return pid_; }

 private:
  // In memory that is shared with the child. Only one child exists at a time.
  static std::atomic<bool>& finished() {
    static void* const page =
        mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return *static_cast<std::atomic<bool>*>(page);
  }

  static bool handle_traps() {
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t*, [[maybe_unused]] void* interrupted) {
#ifdef __x86_64__
      static_cast<ucontext_t*>(interrupted)->uc_mcontext.gregs[REG_EFL] |= 0x100;
#endif
      kill(getpid(), SIGSTOP);
    };
    return sigaction(SIGTRAP, &action, nullptr) == 0;
  }

  void wait_for_stop() const {
    int status = 0;
    CHECK(waitpid(pid_, &status, WUNTRACED) == pid_ && WIFSTOPPED(status));
    CHECK(WSTOPSIG(status) == (uses_ptrace ? SIGTRAP : SIGSTOP));
  }

  pid_t pid_;
};
