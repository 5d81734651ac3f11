/* The writers' lock: StoreLock, and the owner numbers that it has from ProcessLocks.
 *
 * Process 0 has two threads and process 1 has one. Each thread takes the lock once. A process may be
 * killed at any step, and a new one then starts in its place and may get a dead one's number.
 *
 * It asserts that:
 *  - one thread at a time holds the lock;
 *  - a holder never finds a transaction that has not been rolled back;
 *  - every thread finishes, and a sleep needs its time limit only after a kill, or after another
 *    waiter has given up.
 *
 * Each MUTATE_ switch breaks one rule of the protocol, and must make the check fail.
 */
#define THREADS 3
#define NUMBERS 2
#define KILLS 2

#define OWNER_DIED 3
#define SLEEPERS 4
#define HOLDER(value) (value & 3)
#define ME (_pid / 2) /* the thread's process */

byte word;
byte locked_by[NUMBERS + 1]; /* the process that has each number's byte, plus one */
bool asleep[THREADS];        /* on the futex */

/* Each process's own memory. The mutexes hold a thread's _pid plus one. */
byte owner[2], taken[2], joining[2], locks_mutex[2];

bool killed[2];
byte stopped; /* threads of the killed process that have ended */

/* These only serve the assertions. */
bool inside[THREADS];
bool half_done; /* the journal is not empty */
byte excuses;   /* for a sleep that nobody ends */

#define CAN_LOCK(number) (locked_by[number] == 0 || locked_by[number] == ME + 1)

/* Its loop of compare-and-swap is one step here. */
inline mark_if_held_by(number) {
  atomic {
    done = HOLDER(word) == number;
#ifdef MUTATE_FREE_WITHOUT_RECOVERY
    word = (done -> word & SLEEPERS : word)
#else
    word = (done -> OWNER_DIED | (word & SLEEPERS) : word)
#endif
  }
}

inline join() {
  atomic { joining[ME] == 0 -> joining[ME] = _pid + 1 }
  if
  :: owner[ME] == 0 ->
     atomic { /* only a process that has joined contends for locks_mutex */
       if
#ifdef MUTATE_REPEATED_NUMBERS /* as thread ids are, in two PID namespaces */
       :: true -> holder = 1
#else
       :: CAN_LOCK(1) -> holder = 1
       :: !CAN_LOCK(1) && CAN_LOCK(2) -> holder = 2
#endif
       fi;
       locked_by[holder] = ME + 1; taken[ME] = holder
     }
#if defined(MUTATE_JOIN_BEFORE_MARKING)
     owner[ME] = holder; mark_if_held_by(holder)
#elif defined(MUTATE_JOIN_WITHOUT_MARKING)
     owner[ME] = holder
#else
     mark_if_held_by(holder); owner[ME] = holder
#endif
  :: else
  fi;
  d_step { joining[ME] = 0; holder = 0; done = false }
}

/* One step, since its compare-and-swap fails only if the lock was taken after the load. */
inline take(sleepers) {
  atomic {
    seen = word;
    if
    :: HOLDER(seen) == 0 || HOLDER(seen) == OWNER_DIED ->
       word = owner[ME] | sleepers | (seen & SLEEPERS);
       assert(!inside[0] && !inside[1] && !inside[2]);
       inside[_pid] = true;
       goto acquired
    :: else -> seen = 0
    fi
  }
}

inline mark_if_dead() {
  atomic {
    locks_mutex[ME] == 0;
    if
#ifdef MUTATE_FORGET_OWN_BYTES
    :: CAN_LOCK(holder) ->
#else
    :: taken[ME] != holder && CAN_LOCK(holder) ->
#endif
       locks_mutex[ME] = _pid + 1; locked_by[holder] = ME + 1
    :: else -> goto alive
    fi
  }
#ifdef MUTATE_UNLOCK_BEFORE_MARKING
  locked_by[holder] = 0;
  atomic { mark_if_held_by(holder); locks_mutex[ME] = 0 }
#else
  mark_if_held_by(holder);
  atomic { locked_by[holder] = 0; locks_mutex[ME] = 0 }
#endif
}

inline futex_wait() {
  atomic {
    if
    :: word == (seen | SLEEPERS) -> asleep[_pid] = true
    :: skip /* the word has changed, or the sleep ends early */
    fi;
    seen = 0; holder = 0
  }
  if
  :: !asleep[_pid]
#ifndef MUTATE_SLEEP_WITHOUT_LIMIT
  :: atomic { timeout -> assert(excuses > 0); excuses--; asleep[_pid] = false }
#endif
  fi
}

#define RETRY seen = 0; holder = 0; done = false; goto retry

active [THREADS] proctype thread() {
  byte seen, holder;
  bool done;
  do
  :: {
       if :: owner[ME] == 0 -> join() :: else fi;
       take(0);
retry:
#ifdef MUTATE_FORGET_OTHER_SLEEPERS
       take(0);
#else
       take(SLEEPERS);
#endif
       atomic {
         seen = word; holder = HOLDER(seen);
         if :: holder == 0 || holder == OWNER_DIED -> RETRY :: else fi
       }
       mark_if_dead();
alive: atomic {
         if
         :: done -> RETRY
         :: !done -> excuses++; seen = 0; holder = 0; goto end /* out of patience */
         :: !done && word != seen -> RETRY
         :: !done && word == seen -> word = seen | SLEEPERS
         fi
       }
       futex_wait();
       goto retry;

acquired:
       atomic { half_done = half_done && HOLDER(seen) != OWNER_DIED; seen = 0 } /* recover() */
       atomic { assert(!half_done); half_done = true }
       atomic { half_done = false; inside[_pid] = false; done = word >= SLEEPERS; word = 0 }
       atomic {
         if
         :: done && asleep[0] -> asleep[0] = false
         :: done && asleep[1] -> asleep[1] = false
         :: done && asleep[2] -> asleep[2] = false
         :: else
         fi;
         done = false
       }
end:   false
     } unless {
       atomic {
         killed[ME] -> inside[_pid] = false; asleep[_pid] = false;
         seen = 0; holder = 0; done = false; stopped++
       }
       !killed[ME]; stopped--
     }
  od
}

/* The kernel releases a process's bytes once all its threads have ended. */
active proctype killer() {
  byte kills, victim;
  do
  :: atomic {
       kills < KILLS && stopped == 0 -> kills++;
       if :: victim = 0 :: victim = 1 fi;
       killed[victim] = true
     }
     atomic {
       stopped == 2 - victim;
       locked_by[1] = (locked_by[1] == victim + 1 -> 0 : locked_by[1]);
       locked_by[2] = (locked_by[2] == victim + 1 -> 0 : locked_by[2]);
       owner[victim] = 0; taken[victim] = 0; joining[victim] = 0; locks_mutex[victim] = 0;
       killed[victim] = false; victim = 0; excuses++
     }
  :: break
  od
}
