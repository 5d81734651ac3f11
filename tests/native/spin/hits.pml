/* Lock-free hits: Index, Reader, Journal and the part of StoreState that frees entries.
 *
 * There is one bucket, with one way and a chain, and every mark matches. Entries come and go in
 * blocks 1 and 2. The wanted entry is one of those, or stays in block 3, at the end of the chain.
 *
 * One process stands for all
 * writers, because lock.pml shows that they take turns. One stands for all readers, because they
 * share nothing. Either may be killed after any of its writes, any number of times, and is then
 * replaced. A kill at another step would leave the same memory.
 *
 * It asserts that:
 *  - a reader never reads a freed block, and copies only the answer that it asked for;
 *  - an entry hits if no writer tries to remove it during the lookup;
 *  - a lookup finishes while the writer is stopped;
 *  - every use in the ring is an allocated entry;
 *  - between transactions, the index has exactly the listed entries;
 *  - a dead reader keeps no block from being freed.
 *
 * Each MUTATE_ switch breaks one rule of the protocol, and must make an assertion fail.
 */
#define BLOCKS 3
#define NONE 0
#define UNCHAINED (BLOCKS + 1)

/* The fields that the journal covers. */
#define WAY 0
#define OVERFLOW 1
#define NEXT(block) (1 + block)
#define STATE(block) (1 + BLOCKS + block)
byte field[2 + 2 * BLOCKS];

#define FREE 0
#define UNLISTED 1 /* and pinned by the writer that is filling it */
#define LISTED 2
#define RETIRED 3

bool is_wanted[BLOCKS + 1]; /* whether the block has the digest that the reader looks up */
byte hazard[2];
byte use; /* a ring of one */

byte logged, log_field[4], log_old[4];
bool reader_byte; /* the byte of ProcessLocks that owns the Reader is locked */

/* These only serve the assertions. */
bool published; /* the wanted entry is committed, and no writer has begun to remove it */
bool must_hit;  /* and that has been so since the lookup began */
bool in_chain;  /* the reader has read the head of the chain */
bool changed;   /* and the index has changed since */
hidden byte at, seen, each;

#define MAY_DIE if :: skip :: goto killed fi

inline write(place, value) {
  field[place] = value;
  changed = changed || (in_chain && place <= NEXT(BLOCKS))
}

/* One step, since no other process reads the journal of a live writer. */
inline set(place, value) {
  atomic {
#ifdef MUTATE_WRITE_BEFORE_LOGGING
    if :: skip :: write(place, value); goto killed fi;
#endif
    log_field[logged] = place; log_old[logged] = field[place]; logged++;
    MAY_DIE;
    write(place, value);
    MAY_DIE
  }
}

inline pop() { logged--; log_field[logged] = 0; log_old[logged] = 0 }

inline commit() {
  skip;
  d_step {
    do :: logged > 0 -> pop() :: else -> break od;
    seen = (field[WAY] == NONE -> 0 : 1 << field[WAY]);
    at = field[OVERFLOW];
    do
    :: at != NONE -> assert(at != UNCHAINED && !(seen & 1 << at));
       seen = seen | 1 << at; at = field[NEXT(at)]
    :: else -> break
    od;
    published = false;
    for (each : 1 .. BLOCKS) {
      assert((field[STATE(each)] == LISTED) == ((seen >> each) & 1));
      published = published || (field[STATE(each)] == LISTED && is_wanted[each]);
      if /* nothing may read these, so clearing them only saves states */
      :: field[STATE(each)] == FREE -> is_wanted[each] = false; field[NEXT(each)] = NONE
      :: else
      fi
    }
    assert(use == NONE || field[STATE(use)] != FREE)
  }
}

inline choose(state) {
  if
  :: field[STATE(1)] == state -> block = 1
  :: field[STATE(2)] == state -> block = 2
  fi
}

/* Reader::release() */
inline release() {
#ifdef MUTATE_ERASE_USES_FIRST
  if :: atomic { use == block -> use = NONE } :: else fi;
#endif
#ifndef MUTATE_IGNORE_HAZARDS
  held = hazard[0] == block;
  held = held || hazard[1] == block;
#endif
#ifndef MUTATE_ERASE_USES_FIRST
  if :: atomic { !held && use == block -> use = NONE } :: else fi
#endif
}

inline free_or_retire() {
  release();
  set(STATE(block), (held -> RETIRED : FREE))
}

inline insert() {
  if
  :: field[WAY] == NONE -> set(WAY, block)
  :: true -> /* as if other entries had filled the ways */
#ifndef MUTATE_ROLLBACK_LEAVES_NEXT
     field[NEXT(block)] = UNCHAINED;
#endif
#ifdef MUTATE_LINK_BEFORE_NEXT
     link = field[OVERFLOW]; set(OVERFLOW, block); set(NEXT(block), link)
#else
     set(NEXT(block), field[OVERFLOW]); set(OVERFLOW, block)
#endif
  fi
}

inline remove() {
  if
  :: field[WAY] == block -> set(WAY, NONE)
  :: else ->
     d_step {
       link = OVERFLOW;
       do :: field[link] != block -> link = NEXT(field[link]) :: else -> break od;
       skip
     }
#if defined(MUTATE_UNCHAIN_FIRST)
     set(NEXT(block), UNCHAINED); set(link, log_old[0])
#elif defined(MUTATE_NEVER_UNCHAIN)
     set(link, field[NEXT(block)])
#else
     set(link, field[NEXT(block)]); set(NEXT(block), UNCHAINED)
#endif
  fi
}

/* ReaderPool::clear_dead_hazards() */
inline clear_dead_hazards() {
#if defined(MUTATE_CLEAR_WITHOUT_THE_BYTE)
  if :: !reader_byte -> hazard[0] = NONE; hazard[1] = NONE :: else fi
#elif defined(MUTATE_KEEP_DEAD_HAZARDS)
  atomic { assert(reader_byte || hazard[0] + hazard[1] == NONE) }
#else
  atomic { /* no reader can start while the writer has the byte */
    if :: !reader_byte -> hazard[0] = NONE; hazard[1] = NONE :: else fi;
    assert(reader_byte || hazard[0] + hazard[1] == NONE)
  }
#endif
}

active proctype writer() {
  byte block, link;
  bool held;
  atomic {
    if
    :: field[OVERFLOW] = 3; field[STATE(3)] = LISTED; is_wanted[3] = true; published = true
    :: skip
    fi
  }
  do
  :: if
     :: atomic { /* a put */
          choose(FREE);
          set(STATE(block), UNLISTED);
          commit();
          if :: !published -> is_wanted[block] = true :: skip fi;
          MAY_DIE;
          set(STATE(block), LISTED)
        }
        insert()
     :: atomic { /* an eviction */
          choose(LISTED);
          published = published && !is_wanted[block];
          must_hit = must_hit && published
        }
        remove();
        free_or_retire()
     :: atomic { choose(UNLISTED) } /* a dead writer's pin */
        free_or_retire()
     :: atomic { choose(RETIRED) }
        clear_dead_hazards();
        free_or_retire()
     :: atomic { use != NONE -> use = NONE } /* a drain */
     fi;
finished:
     atomic { commit(); block = 0; link = 0; held = false }
  od;

killed: /* the next holder of the lock recovers */
  atomic { block = 0; link = 0; held = false }
#ifndef MUTATE_NO_ROLLBACK
  do
  :: atomic { logged > 0 -> write(log_field[logged - 1], log_old[logged - 1]); MAY_DIE; pop() }
  :: else -> break
  od;
#endif
  goto finished
}

inline announce(slot, block) { atomic { hazard[slot] = block; MAY_DIE } }

#define ALLOCATED(block) (field[STATE(block)] != FREE)
#define LINK_IS_ALLOCATED (link <= OVERFLOW || ALLOCATED(link - 1))

inline look_again() { atomic { assert(LINK_IS_ALLOCATED); safe = field[link] == ref } }

inline protect(slot) {
#if defined(MUTATE_NO_SECOND_LOOK)
  announce(slot, ref); safe = true
#elif defined(MUTATE_RELAXED_HAZARD) /* the store may pass the load */
  look_again(); announce(slot, ref)
#else
  announce(slot, ref); look_again()
#endif
}

active proctype reader() {
  byte ref, link;
  bit slot;
  bool safe, found;
start:
  reader_byte = true;
  do
  :: announce(0, NONE); /* ReaderTable::activate(), or the end of the last lookup */
     announce(1, NONE);
     atomic { must_hit = published; link = WAY; ref = field[WAY] }
     if
     :: ref != NONE ->
        protect(0);
        atomic {
          assert(!safe || ALLOCATED(ref));
          found = safe && is_wanted[ref]; safe = false; link = OVERFLOW;
          ref = (found -> ref : NONE)
        }
     :: atomic { ref == NONE -> link = OVERFLOW }
     fi;
     do
     :: found -> break
     :: atomic {
          !found -> assert(LINK_IS_ALLOCATED);
          in_chain = true; changed = changed && link != OVERFLOW;
          ref = field[link];
          if :: ref == NONE -> break :: else fi
        }
        if :: ref == UNCHAINED :: else -> protect(slot) fi;
        atomic {
          if
          :: safe -> assert(ALLOCATED(ref)); found = is_wanted[ref]; link = NEXT(ref)
#ifdef MUTATE_MISS_IN_PLACE_OF_RESTART
          :: else -> break
#else
          :: else -> assert(changed); link = OVERFLOW
#endif
          fi;
#ifndef MUTATE_ONE_HAZARD
          slot = !slot;
#endif
          safe = false; ref = (found -> ref : NONE)
        }
     od;
     atomic {
       assert(found || !must_hit);
       must_hit = false; in_chain = false; changed = false; link = 0; slot = 0;
       if :: found && use == NONE -> use = ref; MAY_DIE :: else fi
     }
     atomic { assert(!found || (ALLOCATED(ref) && is_wanted[ref])); ref = 0; found = false } /* the copy */
  od;

killed:
  atomic {
    reader_byte = false; must_hit = false; in_chain = false; changed = false;
    ref = 0; link = 0; slot = 0; safe = false; found = false
  }
  goto start
}
