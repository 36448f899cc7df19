"""LLVM text for the code that runs a table of launches on the thread pool.

A launch is cut into chunks, and each thread gets a range of them. It works through its own range, then
steals from the others. The caller waits for chunks, never for threads, so a worker that is asleep or
descheduled delays nobody.
"""

from __future__ import annotations

from kernlet.backends.cpu import host
from kernlet.backends.cpu.layout import (
    ACQUIRE,
    ARRAY_DATA,
    BUSY,
    DONE,
    JOB,
    LANE_BYTES,
    LANES,
    LOCK,
    RELEASE,
    SLEEPING,
    SPINS,
    TUPLE_ITEMS,
    TUPLE_SIZE,
    YIELD,
)
from kernlet.backends.cpu.system import C_CONVENTION

ENTRIES = ("run", "work", "spin")


def source() -> str:
    arm = host.architecture() == "aarch64"
    pause = "call void @llvm.aarch64.isb(i32 15)" if arm else "call void @llvm.x86.sse2.pause()"
    # A range is one word, so that one exchange claims a chunk: threads << 48 | end << 24 | next.
    return f"""
define {C_CONVENTION} void @spin(i64 %count) #0 {{
entry:
  br label %again
again:
  %left = phi i64 [%count, %entry], [%fewer, %again]
  {pause}
  %fewer = sub i64 %left, 1
  %more = icmp sgt i64 %fewer, 0
  br i1 %more, label %again, label %done
done:
  ret void
}}

define internal ptr @lane(ptr %pool, i64 %thread) #0 {{
  %first = getelementptr i8, ptr %pool, i64 {LANES}
  %lane = getelementptr [{LANE_BYTES} x i8], ptr %first, i64 %thread
  ret ptr %lane
}}

define internal i1 @has_chunks(i64 %range) #0 {{
  %next = and i64 %range, 16777215
  %high = lshr i64 %range, 24
  %end = and i64 %high, 16777215
  %any = icmp ult i64 %next, %end
  ret i1 %any
}}

; Runs chunks from each thread's range in turn, starting with its own.
define internal void @drain(ptr %pool, i64 %thread, i64 %threads) #0 {{
entry:
  br label %look
look:
  %victim = phi i64 [%thread, %entry], [%victim, %claim], [%victim, %execute], [%wrapped, %move_on]
  %count = phi i64 [0, %entry], [%count, %claim], [%counted, %execute], [%count, %move_on]
  %lane = call ptr @lane(ptr %pool, i64 %victim)
  %range = load atomic i64, ptr %lane monotonic, align 8
  %any = call i1 @has_chunks(i64 %range)
  ; The range may belong to a later launch, which has no scratch memory for this thread.
  %allowed_threads = lshr i64 %range, 48
  %allowed = icmp ult i64 %thread, %allowed_threads
  %wanted = and i1 %any, %allowed
  br i1 %wanted, label %claim, label %move_on
claim:
  %taken = add i64 %range, 1
  %exchange = cmpxchg ptr %lane, i64 %range, i64 %taken acquire monotonic
  %won = extractvalue {{i64, i1}} %exchange, 1
  br i1 %won, label %execute, label %look
execute:
  %job_at = getelementptr i8, ptr %pool, i64 {JOB}
  %job = load {{ptr, ptr}}, ptr %job_at
  %launch = extractvalue {{ptr, ptr}} %job, 0
  %slots = extractvalue {{ptr, ptr}} %job, 1
  %head = load {{ptr, i64, i64, i64}}, ptr %launch
  %kernel = extractvalue {{ptr, i64, i64, i64}} %head, 0
  %tasks = extractvalue {{ptr, i64, i64, i64}} %head, 1
  %chunks = extractvalue {{ptr, i64, i64, i64}} %head, 3
  %chunk = and i64 %range, 16777215
  %scaled_begin = mul i64 %chunk, %tasks
  %scaled_end = add i64 %scaled_begin, %tasks
  %begin = udiv i64 %scaled_begin, %chunks
  %end = udiv i64 %scaled_end, %chunks
  %parameters = getelementptr i64, ptr %launch, i64 5
  call void %kernel(ptr %parameters, ptr %slots, i64 %begin, i64 %end, i64 %thread)
  %counted = add i64 %count, 1
  br label %look
move_on:
  %following = add i64 %victim, 1
  %past = icmp uge i64 %following, %threads
  %wrapped = select i1 %past, i64 0, i64 %following
  %around = icmp eq i64 %wrapped, %thread
  br i1 %around, label %report, label %look
report:
  %done_at = getelementptr i8, ptr %pool, i64 {DONE}
  atomicrmw add ptr %done_at, i64 %count release
  ret void
}}

; A worker thread. Its argument is the pool's address and its own number.
define {C_CONVENTION} void @work(ptr %argument) #0 {{
entry:
  %pair = load {{ptr, i64}}, ptr %argument
  %pool = extractvalue {{ptr, i64}} %pair, 0
  %thread = extractvalue {{ptr, i64}} %pair, 1
  %lane = call ptr @lane(ptr %pool, i64 %thread)
  %sleeping = getelementptr i8, ptr %lane, i64 {SLEEPING}
  {field("patience", "i64", "pool", SPINS)}
  br label %watch
watch:
  %spins = phi i64 [0, %entry], [0, %help], [%more_spins, %idle], [0, %cancel], [0, %sleep]
  %range = load atomic i64, ptr %lane monotonic, align 8
  %any = call i1 @has_chunks(i64 %range)
  br i1 %any, label %help, label %idle
help:
  %threads = lshr i64 %range, 48
  call void @drain(ptr %pool, i64 %thread, i64 %threads)
  br label %watch
idle:
  {pause}
  %more_spins = add i64 %spins, 1
  %patient = icmp ult i64 %spins, %patience
  br i1 %patient, label %watch, label %announce
announce:
  store atomic i64 1, ptr %sleeping seq_cst, align 8
  %late = load atomic i64, ptr %lane seq_cst, align 8
  %came = call i1 @has_chunks(i64 %late)
  br i1 %came, label %cancel, label %sleep
cancel:
  %was = atomicrmw xchg ptr %sleeping, i64 0 seq_cst
  %unnoticed = icmp eq i64 %was, 1
  br i1 %unnoticed, label %watch, label %sleep
sleep:
  {field("lock", "ptr", "lane", LOCK)}
  {field("acquire", "ptr", "pool", ACQUIRE)}
  call {C_CONVENTION} i32 %acquire(ptr %lock, i32 1)
  br label %watch
}}

define internal void @share(ptr %pool, ptr %launch, ptr %slots, i64 %threads, i64 %chunks) #0 {{
entry:
  %job_at = getelementptr i8, ptr %pool, i64 {JOB}
  %slots_at = getelementptr ptr, ptr %job_at, i64 1
  %done_at = getelementptr i8, ptr %pool, i64 {DONE}
  store ptr %launch, ptr %job_at
  store ptr %slots, ptr %slots_at
  store atomic i64 0, ptr %done_at monotonic, align 8
  %tag = shl i64 %threads, 48
  br label %hand_out
hand_out:
  %thread = phi i64 [0, %entry], [%following, %handed]
  %begin = phi i64 [0, %entry], [%end, %handed]
  %following = add i64 %thread, 1
  %scaled_end = mul i64 %following, %chunks
  %end = udiv i64 %scaled_end, %threads
  %high = shl i64 %end, 24
  %bounds = or i64 %high, %begin
  %range = or i64 %tag, %bounds
  %lane = call ptr @lane(ptr %pool, i64 %thread)
  store atomic i64 %range, ptr %lane seq_cst, align 8
  %sleeping = getelementptr i8, ptr %lane, i64 {SLEEPING}
  %seen = load atomic i64, ptr %sleeping seq_cst, align 8
  %asleep = icmp ne i64 %seen, 0
  br i1 %asleep, label %claim_wake, label %handed
claim_wake:
  %was = atomicrmw xchg ptr %sleeping, i64 0 seq_cst
  %still = icmp ne i64 %was, 0
  br i1 %still, label %wake, label %handed
wake:
  {field("lock", "ptr", "lane", LOCK)}
  {field("release", "ptr", "pool", RELEASE)}
  call {C_CONVENTION} void %release(ptr %lock)
  br label %handed
handed:
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %hand_out, label %take_part
take_part:
  call void @drain(ptr %pool, i64 0, i64 %threads)
  {field("patience", "i64", "pool", SPINS)}
  br label %wait
wait:
  %spins = phi i64 [0, %take_part], [%more_spins, %idle], [%spins, %stand_aside]
  %done = load atomic i64, ptr %done_at acquire, align 8
  %all = icmp eq i64 %done, %chunks
  br i1 %all, label %finished, label %idle
idle:
  {pause}
  %more_spins = add i64 %spins, 1
  %patient = icmp ult i64 %spins, %patience
  br i1 %patient, label %wait, label %stand_aside
stand_aside:
  {field("yield", "ptr", "pool", YIELD)}
  call {C_CONVENTION} i32 %yield()
  br label %wait
finished:
  ret void
}}

; The table is the pool's address, then the launches.
; A launch is its kernel, tasks, threads, chunks and length in words, then the kernel's parameters.
define internal void @run_launches(ptr %table, ptr %slots) #0 {{
entry:
  %pool = load ptr, ptr %table
  %first = getelementptr ptr, ptr %table, i64 1
  %busy = getelementptr i8, ptr %pool, i64 {BUSY}
  br label %next
next:
  %launch = phi ptr [%first, %entry], [%following, %alone], [%following, %together]
  %head = load {{ptr, i64, i64, i64, i64}}, ptr %launch
  %kernel = extractvalue {{ptr, i64, i64, i64, i64}} %head, 0
  %tasks = extractvalue {{ptr, i64, i64, i64, i64}} %head, 1
  %threads = extractvalue {{ptr, i64, i64, i64, i64}} %head, 2
  %chunks = extractvalue {{ptr, i64, i64, i64, i64}} %head, 3
  %length = extractvalue {{ptr, i64, i64, i64, i64}} %head, 4
  %following = getelementptr i64, ptr %launch, i64 %length
  switch i64 %threads, label %ask [i64 0, label %finished  i64 1, label %alone]
ask:
  %exchange = cmpxchg ptr %busy, i64 0, i64 1 acquire monotonic
  %ours = extractvalue {{i64, i1}} %exchange, 1
  br i1 %ours, label %together, label %alone
together:
  call void @share(ptr %pool, ptr %launch, ptr %slots, i64 %threads, i64 %chunks)
  store atomic i64 0, ptr %busy release, align 8
  br label %next
alone:
  %parameters = getelementptr i64, ptr %launch, i64 5
  call void %kernel(ptr %parameters, ptr %slots, i64 0, i64 %tasks, i64 0)
  br label %next
finished:
  ret void
}}

; Each slot is the data of an array in the tuple.
define {C_CONVENTION} void @run(ptr %table, ptr %arrays) #0 {{
entry:
  {field("count", "i64", "arrays", TUPLE_SIZE)}
  %items = getelementptr i8, ptr %arrays, i64 {TUPLE_ITEMS}
  %slots = alloca ptr, i64 %count
  br label %fill
fill:
  %slot = phi i64 [0, %entry], [%following, %fill]
  %item_at = getelementptr ptr, ptr %items, i64 %slot
  %array = load ptr, ptr %item_at
  {field("data", "ptr", "array", ARRAY_DATA)}
  %slot_at = getelementptr ptr, ptr %slots, i64 %slot
  store ptr %data, ptr %slot_at
  %following = add i64 %slot, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %fill, label %go
go:
  call void @run_launches(ptr %table, ptr %slots)
  ret void
}}
"""


def field(name: str, kind: str, record: str, offset: int) -> str:
    return (
        f"%{name}_at = getelementptr i8, ptr %{record}, i64 {offset}\n  %{name} = load {kind}, ptr %{name}_at"
    )
