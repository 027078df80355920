/*
 * A Spin model of the gate, with the posters of include/ferry/detail/{direct,gate}.h and the proxy of
 * src/proxy/gate.c.
 *
 * Posters try to store for ever. Meanwhile the proxy releases the region and gives its slot to another, stops
 * and starts again, or takes the channel off the direct path. Spin checks that no store follows the end of
 * such a close, also after the gate has opened again, and that the posters let a closed gate become empty.
 *
 * Memory is sequentially consistent, except that a poster may load before it has entered. Its loads, which are
 * issued together, are one step. Stamps come round again after two generations in place of 255.
 *
 * -DIMPATIENT lets a poster stop waiting at any moment, as it does after FERRY_GATE_POLLS. Each -DBUG_* injects
 * a bug that the checks must find; ./run tries them all.
 */
#define POSTERS 2
#define CLOSES 2
#define STAMP(generation) (1 + (generation) % 2)
#define GENERATION (closed -> -1 : open_in) /* ferry_gate_generation() */

/* In the posters' memory: the gate's state, its copy of one entry, and the channel's pass. */
byte inside, open_in;
bool closed = true, opener;
byte copied, copied_stamp, pass;

/* In host memory. Regions are numbered from 1. */
byte permit = 1, opened, listed = 1;
bool granted = true;

/* For the checks alone. */
byte mapped = 1;
bool is_stopped, has_left, is_draining;
byte entries; /* into the closed gate since it was last empty */

inline enter()
{
    generation = GENERATION;
    inside++;
#ifndef IMPATIENT
    entries = entries + is_draining;
    assert(entries <= 3 * POSTERS) /* one to renew, one to try again, and one for the next post */
#endif
}

inline leave()
{
    inside--;
    entries = (inside == 0 -> 0 : entries)
}

inline load()
{
    region = copied;
    stamp = copied_stamp;
    seen = pass
}

/* ferry_await_zero() */
inline await_zero(word)
{
#ifdef IMPATIENT
    skip
#else
    word == 0
#endif
}

/* ferry_gate_open() */
inline open()
{
    seen = permit;
    if
    :: seen == 0 || GENERATION > 0
    :: else ->
#ifndef BUG_CLEARS_LAST
       atomic { closed = false; open_in = 0 };
#endif
       opened = seen;
       if
#ifndef BUG_NO_SECOND_LOOK
       :: permit != seen
#endif
       :: else ->
#ifdef BUG_CLEARS_LAST
          atomic { closed = false; open_in = 0 };
#endif
#ifndef BUG_KEEPS_ENTRIES
          atomic { copied = 0; copied_stamp = 0 };
#endif
          open_in = open_in + seen
       fi
    fi
}

/* ferry_gate_renew(), which leaves its result in `generation`. Its catching up may fail at any time. */
inline renew()
{
    if
#ifdef BUG_KEEPS_TRYING
    :: generation < 0 -> await_zero(inside)
#else
    :: generation <= 0 -> await_zero(inside)
#endif
    :: else
    fi;
    if
    :: generation = 0; goto renewed
    :: generation > 0
    :: atomic { generation <= 0 && !opener -> opener = true; generation = 0 };
       open();
       atomic { opener = false; seen = 0 }
    :: atomic { generation <= 0 && opener -> generation = 0 }; await_zero(opener)
    fi;
    atomic { enter() };
    if
    :: generation > 0 ->
       if /* ferry_posters_copy_grant() */
       :: pass != generation && granted -> pass = generation
       :: else
       fi;
       if /* ferry_gate_copy_dirent() */
       :: atomic { copied_stamp != STAMP(generation) && listed != 0 -> region = listed };
          atomic { copied = region; copied_stamp = STAMP(generation); region = 0 }
       :: else
       fi
    :: else
    fi;
    atomic { leave() };
renewed:
}

#ifdef BUG_ANY_PASS
#define HAS_PASS (seen != 0)
#else
#define HAS_PASS (seen == generation)
#endif

/* ferry_direct_admit(), the store, and ferry_direct_finish(). A post that is not admitted goes to the proxy. */
active [POSTERS] proctype poster()
{
    short generation;
    byte region, stamp, seen;
    bool has_renewed;
    do
    :: if
       :: atomic { enter() }; atomic { load() }
       :: atomic { load() }; atomic { enter() }
       fi;
       if
       :: generation > 0 && HAS_PASS && stamp == STAMP(generation) ->
          atomic {
              assert(region == mapped && !is_stopped && !has_left); /* the store */
              region = 0; stamp = 0; seen = 0; generation = 0; has_renewed = false
          };
          atomic { leave() }
       :: else ->
          atomic { leave(); region = 0; stamp = 0; seen = 0 };
          if
          :: has_renewed -> generation = 0
          :: else -> renew()
          fi;
          atomic { has_renewed = generation > 0; generation = 0 }
       fi
    od
}

/* close_gate(), and the drain, which for kernels is an entry of the copy queue and so comes later. */
inline close()
{
#ifdef BUG_LOOKS_FIRST
    was_opened = opened == generation;
    permit = 0;
#else
    permit = 0;
    was_opened = opened == generation;
#endif
    if
    :: was_opened ->
       atomic { was_opened = false; generation++; closed = true; is_draining = true };
#ifdef BUG_NO_DRAIN
       atomic { is_draining = false; entries = 0 }
#else
       atomic { inside == 0 -> is_draining = false }
#endif
    :: else
    fi
}

active proctype proxy()
{
    byte generation = 1, closes;
    bool was_opened;
    for (closes : 1 .. CLOSES) {
        if
        :: listed != 0 -> /* ferry_gates_withdraw(), and sweep() */
           close();
           atomic { listed = 0; mapped = 0 };
           permit = generation;
           if
           :: atomic { mapped = 1 + closes; listed = mapped } /* offer() */
           :: skip
           fi
        :: close(); /* ferry_gates_follow_proxy() */
           is_stopped = true;
           atomic { is_stopped = false; permit = generation }
        :: granted -> /* ferry_direct_leave(), with another channel staying */
           granted = false;
           close();
           atomic { has_left = true; permit = generation }
        fi
    }
}
