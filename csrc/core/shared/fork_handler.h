// Calls each gate's fork handlers around every fork() of this process.
#pragma once

namespace servecore {

class Gate;

void guard_forks(Gate& gate);
void stop_guarding_forks(Gate& gate);

}  // namespace servecore
