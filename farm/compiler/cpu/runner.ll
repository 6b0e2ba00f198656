; The plan runner and its thread pool. farm/runtime/abi.py describes the interface, and gives the
; values of the capitalised names, but for those in runner.py, which depend on the architecture.
; No optimiser sees this text, so it is written as it should run.

%Frame = type {
  ptr, i64, ptr, i64, i64, ptr,  ; 0-5  the kernels' Context
  ptr,                           ; 6    the pool
  ptr,                           ; 7    the code
  ptr,                           ; 8    the registers
  i64                            ; 9    the counter: the number of the current instruction
}
%Instruction = type { i64, i64, i64, i64 }

; What different threads write lies on different lines, of 128 bytes.
; The head: threads, syscall, sched_yield, clock_gettime, workers, GOMP_parallel, omp_get_thread_num
%Head  = type { i64, ptr, ptr, ptr, i64, ptr, ptr, [72 x i8] }
%Loop  = type { i64, ptr, ptr, [104 x i8] }           ; epoch (odd while the loop is open), task, data
%Crew  = type { i32, i32, [120 x i8] }                ; the workers inside the loop, and their status
%Flag  = type { i32, [124 x i8] }
%Share = type { i64, i64, [112 x i8] }                ; a thread's next index, and the end of its indices
%Pool  = type {
  %Head,         ; 0
  %Loop,         ; 1
  %Crew,         ; 2
  %Flag,         ; 3  a worker may be asleep; also the futex that it sleeps on
  %Flag,         ; 4  a caller has the pool
  [0 x %Share]   ; 5
}

; ---------------------------------------------------------------------------------------- the runner

define i32 @farm_run(ptr %frame) nounwind {
entry:
  $REFETCH  ; another thread may have loaded the kernels
  %pool.at = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %code.at = getelementptr %Frame, ptr %frame, i64 0, i32 7
  %registers.at = getelementptr %Frame, ptr %frame, i64 0, i32 8
  %counter.at = getelementptr %Frame, ptr %frame, i64 0, i32 9
  %pool = load ptr, ptr %pool.at
  %code = load ptr, ptr %code.at
  %registers = load ptr, ptr %registers.at
  %first = load i64, ptr %counter.at
  %started = call i64 @now(ptr %pool, i32 6)  ; CLOCK_MONOTONIC_COARSE, which never needs a system call
  %deadline = add i64 %started, 20000000
  br label %decode

decode:
  %counter = phi i64 [%first, %entry], [%next, %assign], [%next, %reserve], [%next, %launched],
                     [%destination, %jump], [%next, %require]
  %next = add i64 %counter, 1
  %instruction.at = getelementptr %Instruction, ptr %code, i64 %counter
  %instruction = load %Instruction, ptr %instruction.at
  %opcode = extractvalue %Instruction %instruction, 0
  %a.number = extractvalue %Instruction %instruction, 1
  %b.number = extractvalue %Instruction %instruction, 2
  %c.number = extractvalue %Instruction %instruction, 3
  %a.at = getelementptr i64, ptr %registers, i64 %a.number
  %b.at = getelementptr i64, ptr %registers, i64 %b.number
  %c.at = getelementptr i64, ptr %registers, i64 %c.number
  %b = load i64, ptr %b.at
  %c = load i64, ptr %c.at
  switch i64 %opcode, label %unknown [
    i64 $RETURN, label %stop
    i64 $ADD, label %add
    i64 $MULTIPLY, label %multiply
    i64 $FLOOR_DIVIDE, label %divide
    i64 $MINIMUM, label %minimum
    i64 $MAXIMUM, label %maximum
    i64 $RESERVE, label %reserve
    i64 $LAUNCH, label %launch
    i64 $LOAD, label %load
    i64 $JUMP, label %jump
    i64 $REQUIRE, label %require
    i64 $CLOCK, label %clock
  ]

add:
  %sum = call {i64, i1} @llvm.sadd.with.overflow.i64(i64 %b, i64 %c)
  br label %check

multiply:
  %product = call {i64, i1} @llvm.smul.with.overflow.i64(i64 %b, i64 %c)
  br label %check

check:
  %checked = phi {i64, i1} [%sum, %add], [%product, %multiply]
  %exact = extractvalue {i64, i1} %checked, 0
  %overflowed = extractvalue {i64, i1} %checked, 1
  br i1 %overflowed, label %stop, label %assign

divide:
  ; A divisor is a size. It is zero only where a tensor is empty, and then any quotient will do.
  %divisor = call i64 @llvm.smax.i64(i64 %c, i64 1)
  %truncated = sdiv i64 %b, %divisor
  %remainder = srem i64 %b, %divisor
  %borrow = ashr i64 %remainder, 63
  %quotient = add i64 %truncated, %borrow
  br label %assign

minimum:
  %least = call i64 @llvm.smin.i64(i64 %b, i64 %c)
  br label %assign

maximum:
  %most = call i64 @llvm.smax.i64(i64 %b, i64 %c)
  br label %assign

load:
  %base = inttoptr i64 %b to ptr
  %loaded.at = getelementptr i8, ptr %base, i64 %c
  %loaded = load i64, ptr %loaded.at
  br label %assign

clock:
  %clock.id = trunc i64 %b to i32
  %reading = call i64 @now(ptr %pool, i32 %clock.id)
  br label %assign

assign:
  %value = phi i64 [%exact, %check], [%quotient, %divide], [%least, %minimum], [%most, %maximum],
                   [%loaded, %load], [%reading, %clock]
  store i64 %value, ptr %a.at
  br label %decode

reserve:
  %fits = icmp sge i64 %b, %c
  br i1 %fits, label %decode, label %stop

jump:
  ; Every pass of a loop launches a kernel, so one that never ends still pauses.
  %target = load i64, ptr %a.at
  %stays = icmp eq i64 %b, %c
  %destination = select i1 %stays, i64 %next, i64 %target
  br label %decode

require:
  %met = icmp sle i64 %b, %c
  br i1 %met, label %decode, label %stop

launch:
  %kernel = load ptr, ptr %a.at
  %status = call i32 %kernel(ptr %b.at, ptr %c.at, ptr %frame)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %stop, label %launched

launched:
  %time = call i64 @now(ptr %pool, i32 6)
  %overdue = icmp sgt i64 %time, %deadline
  br i1 %overdue, label %pause, label %decode

unknown:
  br label %stop

pause:
  store i64 %next, ptr %counter.at
  ret i32 $PAUSED

stop:
  %reason = phi i32 [0, %decode], [$OVERFLOW, %check], [$NEEDS_MEMORY, %reserve], [%status, %launch],
                    [$UNMET, %require], [$UNKNOWN_OPCODE, %unknown]
  store i64 %counter, ptr %counter.at
  ret i32 %reason
}

; In nanoseconds.
define internal i64 @now(ptr %pool, i32 %clock) nounwind {
  %time.at = alloca {i64, i64}
  %clock_gettime.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 3
  %clock_gettime = load ptr, ptr %clock_gettime.at
  call i32 %clock_gettime(i32 %clock, ptr %time.at)
  %time = load {i64, i64}, ptr %time.at
  %seconds = extractvalue {i64, i64} %time, 0
  %fraction = extractvalue {i64, i64} %time, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}

; ------------------------------------------------------------------------------------------ the pool
;
; The caller deals the indices out, opens the loop, works until no index is left, closes the loop, and
; waits only for the workers that are inside it. So one that is asleep or descheduled delays nobody.
;
; Twice, two sides each write a word and then read the other's, and at least one must see the other's
; write: entering against closing, and going to sleep against opening. Those accesses are seq_cst.
; All else is handed over by a release and an acquire: the pool through `taken`, the loop and its inputs
; through `epoch`, and the results and the status through `inside`. A cursor only has to count.

define i32 @farm_parallel(ptr %frame, ptr %task, ptr %data, i64 %count) nounwind {
entry:
  %pool.at = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %pool = load ptr, ptr %pool.at
  %epoch.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 0
  %task.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 1
  %data.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 2
  %inside.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 0
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 1
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %threads = load i64, ptr %pool
  %width = call i64 @llvm.smin.i64(i64 %threads, i64 %count)
  %shareable = icmp sgt i64 %width, 1
  br i1 %shareable, label %take, label %alone

take:
  %was.taken = atomicrmw xchg ptr %taken.at, i32 1 acquire
  %free = icmp eq i32 %was.taken, 0
  br i1 %free, label %deal, label %alone

alone:
  %index = phi i64 [0, %entry], [0, %take], [%index.next, %alone.task]
  %alone.status = phi i32 [0, %entry], [0, %take], [%alone.merged, %alone.task]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %alone.task, label %alone.done

alone.task:
  %task.status = call i32 %task(ptr %data, i64 %index, i64 0)
  %alone.merged = or i32 %alone.status, %task.status
  %index.next = add i64 %index, 1
  br label %alone

alone.done:
  ret i32 %alone.status

deal:
  ; Thread t's share ends at ceil(count * (t + 1) / threads), so the caller's is never empty.
  %thread = phi i64 [0, %take], [%thread.next, %deal]
  %begin = phi i64 [0, %take], [%end, %deal]
  %thread.next = add i64 %thread, 1
  %scaled = mul i64 %count, %thread.next
  %scaled.less = sub i64 %scaled, 1
  %last = udiv i64 %scaled.less, %threads
  %end = add i64 %last, 1
  %cursor.at = getelementptr %Pool, ptr %pool, i64 0, i32 5, i64 %thread, i32 0
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 5, i64 %thread, i32 1
  store i64 %begin, ptr %cursor.at
  store i64 %end, ptr %end.at
  %dealt = icmp eq i64 %thread.next, %threads
  br i1 %dealt, label %open, label %deal

open:
  store ptr %task, ptr %task.at
  store ptr %data, ptr %data.at
  %openmp.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 5
  %openmp = load ptr, ptr %openmp.at
  %has.own = icmp eq ptr %openmp, null
  br i1 %has.own, label %announce, label %borrow

borrow:
  %team = trunc i64 %threads to i32
  call void %openmp(ptr @join, ptr %pool, i32 %team, i32 0)  ; returns once all its threads have
  br label %done

announce:
  atomicrmw add ptr %epoch.at, i64 1 seq_cst  ; releases the loop, and all that earlier kernels wrote
  %asleep = load atomic i32, ptr %asleep.at seq_cst, align 4
  %all.awake = icmp eq i32 %asleep, 0
  br i1 %all.awake, label %work, label %wake

wake:
  store atomic i32 0, ptr %asleep.at seq_cst, align 4
  call void @futex(ptr %pool, i64 129, i64 2147483647)  ; FUTEX_WAKE_PRIVATE, everyone
  br label %work

work:
  %own.status = call i32 @drain(ptr %pool, i64 0)
  atomicrmw add ptr %epoch.at, i64 1 seq_cst
  br label %wait

wait:
  %spins = phi i64 [0, %work], [%spins.next, %wait.more]
  %inside = load atomic i32, ptr %inside.at seq_cst, align 4  ; acquires what the workers wrote
  %all.left = icmp eq i32 %inside, 0
  br i1 %all.left, label %done, label %wait.more

wait.more:
  %spins.next = call i64 @spin(ptr %pool, i64 %spins)
  br label %wait

done:
  %caller.status = phi i32 [%own.status, %wait], [0, %borrow]
  %crew.status = atomicrmw xchg ptr %status.at, i32 0 monotonic
  store atomic i32 0, ptr %taken.at release, align 4
  %status = or i32 %caller.status, %crew.status
  ret i32 %status
}

; What each of OpenMP's threads runs, the caller included.
@farm_join = alias void (ptr), ptr @join
define internal void @join(ptr %pool) nounwind {
  $REFETCH
  %number.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 6
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 1
  %omp_get_thread_num = load ptr, ptr %number.at
  %number = call i32 %omp_get_thread_num()
  %thread = zext i32 %number to i64
  %status = call i32 @drain(ptr %pool, i64 %thread)
  atomicrmw or ptr %status.at, i32 %status monotonic
  ret void
}

define ptr @farm_worker(ptr %pool) nounwind {
entry:
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 4
  %epoch.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 0
  %inside.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 0
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 1
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %earlier = atomicrmw add ptr %workers.at, i64 1 monotonic
  %thread = add i64 %earlier, 1
  br label %watch

watch:
  %seen = phi i64 [0, %entry], [%entered, %leave], [%epoch, %changed], [%seen, %idle], [%seen, %woken]
  %spins = phi i64 [0, %entry], [0, %leave], [0, %changed], [%spins.next, %idle], [0, %woken]
  %epoch = load atomic i64, ptr %epoch.at monotonic, align 8
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %idle, label %changed

changed:
  %looks.open = trunc i64 %epoch to i1
  br i1 %looks.open, label %enter, label %watch

enter:
  atomicrmw add ptr %inside.at, i32 1 seq_cst
  %entered = load atomic i64, ptr %epoch.at seq_cst, align 8  ; acquires the loop
  %is.open = trunc i64 %entered to i1
  br i1 %is.open, label %work, label %leave

work:
  $REFETCH  ; another thread wrote the task's code, perhaps where older code was
  %status = call i32 @drain(ptr %pool, i64 %thread)
  atomicrmw or ptr %status.at, i32 %status monotonic
  br label %leave

leave:
  atomicrmw sub ptr %inside.at, i32 1 release
  br label %watch

idle:
  ; A few hundred microseconds: longer than the gaps within a run, and between runs in a loop.
  %spins.next = call i64 @spin(ptr %pool, i64 %spins)
  %patient = icmp ult i64 %spins.next, 8192
  br i1 %patient, label %watch, label %drowsy

drowsy:
  store atomic i32 1, ptr %asleep.at seq_cst, align 4
  %latest = load atomic i64, ptr %epoch.at seq_cst, align 8
  %quiet = icmp eq i64 %latest, %seen
  br i1 %quiet, label %sleep, label %woken

sleep:
  call void @futex(ptr %pool, i64 128, i64 1)  ; FUTEX_WAIT_PRIVATE, unless the flag was cleared since
  br label %woken

woken:
  br label %watch
}

; Runs tasks until none is left: this thread's own share, in order, and then the others' in turn.
define internal i32 @drain(ptr %pool, i64 %thread) nounwind {
entry:
  %task.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 1
  %data.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 2
  %threads = load i64, ptr %pool
  %task = load ptr, ptr %task.at
  %data = load ptr, ptr %data.at
  br label %look

look:
  %owner = phi i64 [%thread, %entry], [%owner, %run], [%neighbour, %move]
  %status = phi i32 [0, %entry], [%merged, %run], [%status, %move]
  %cursor.at = getelementptr %Pool, ptr %pool, i64 0, i32 5, i64 %owner, i32 0
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 5, i64 %owner, i32 1
  %end = load i64, ptr %end.at
  ; Reading first leaves a finished share's line shared, however many threads pass by.
  %cursor = load atomic i64, ptr %cursor.at monotonic, align 8
  %worth.trying = icmp slt i64 %cursor, %end
  br i1 %worth.trying, label %claim, label %move

claim:
  %index = atomicrmw add ptr %cursor.at, i64 1 monotonic
  %claimed = icmp slt i64 %index, %end
  br i1 %claimed, label %run, label %move

run:
  %task.status = call i32 %task(ptr %data, i64 %index, i64 %thread)
  %merged = or i32 %status, %task.status
  br label %look

move:
  %following = add i64 %owner, 1
  %wraps = icmp eq i64 %following, %threads
  %neighbour = select i1 %wraps, i64 0, i64 %following
  %full.circle = icmp eq i64 %neighbour, %thread
  br i1 %full.circle, label %done, label %look

done:
  ret i32 %status
}

; Waits a moment, and counts. Every 16th time it yields, as the awaited thread may need this very core.
define internal i64 @spin(ptr %pool, i64 %spins) nounwind {
entry:
  %spins.next = add i64 %spins, 1
  %phase = and i64 %spins.next, 15
  %polite = icmp eq i64 %phase, 0
  br i1 %polite, label %yield, label %pause

yield:
  %sched_yield.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 2
  %sched_yield = load ptr, ptr %sched_yield.at
  call i32 %sched_yield()
  ret i64 %spins.next

pause:
  $PAUSE
  ret i64 %spins.next
}

define internal void @futex(ptr %pool, i64 %operation, i64 %value) nounwind {
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %syscall.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 1
  %syscall = load ptr, ptr %syscall.at
  call i64 (i64, ...) %syscall(i64 $SYS_FUTEX, ptr %asleep.at, i64 %operation, i64 %value, ptr null)
  ret void
}

declare {i64, i1} @llvm.sadd.with.overflow.i64(i64, i64)
declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
