; The pool of threads that shares a step's tasks.
;
; A step's tasks are cut into chunks, and each thread is handed a run of them in its cursor. It takes
; its own from the front, and then others' from the back. A step ends when its chunks are done, not
; when every thread has shown up, so a thread that the system has put aside delays nobody. The job
; is read only after a chunk has been won, which is what keeps it from changing meanwhile.

; Fields that different threads write lie in different cache lines.
%Job = type { ptr, ptr, ptr, WORD, WORD }      ; kernel, frame, refs, tasks, chunks
%Cursor = type { i64, ptr, WORD, WORD, WORD, [128 x i8] } ; end << 32 | next, pool, number, pthread, threads
%Pool = type {
  WORD, i32, i32, i32, [128 x i8],             ; threads, sleepers, in use, closing
  %Job, [128 x i8],
  WORD, [128 x i8],                            ; chunks done
  [16 x i64], [16 x i64],                      ; mutex, condition
  [0 x %Cursor]
}

; A pool of up to %wanted threads, counting the caller's; null if there is no memory.
define ptr @core_pool_open(WORD %wanted) nounwind {
entry:
  %end = getelementptr %Pool, ptr null, i32 0, i32 11, WORD %wanted
  %size = ptrtoint ptr %end to WORD
  %pool = call ptr @calloc(WORD 1, WORD %size)
  %failed = icmp eq ptr %pool, null
  br i1 %failed, label %done, label %init
init:
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 10
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %count
count:
  %n = phi WORD [1, %init], [%next, %spawn]
  store atomic WORD %n, ptr %pool seq_cst, align BYTES
  %enough = icmp uge WORD %n, %wanted
  br i1 %enough, label %done, label %spawn
spawn:
  %cursor = getelementptr %Pool, ptr %pool, i32 0, i32 11, WORD %n
  %owner = getelementptr %Cursor, ptr %cursor, i32 0, i32 1
  %number = getelementptr %Cursor, ptr %cursor, i32 0, i32 2
  %thread = getelementptr %Cursor, ptr %cursor, i32 0, i32 3
  %team = getelementptr %Cursor, ptr %cursor, i32 0, i32 4
  store WORD %wanted, ptr %team
  store ptr %pool, ptr %owner
  store WORD %n, ptr %number
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @worker, ptr %cursor)
  %next = add WORD %n, 1
  %started = icmp eq i32 %error, 0
  br i1 %started, label %count, label %done
done:
  ret ptr %pool
}

; Ends the threads of a pool that nobody is using, and frees it.
define void @core_pool_close(ptr %pool) nounwind {
entry:
  %closing = getelementptr %Pool, ptr %pool, i32 0, i32 3
  store atomic i32 1, ptr %closing seq_cst, align 4
  call void @wake(ptr %pool)
  %threads = load WORD, ptr %pool
  br label %count
count:
  %n = phi WORD [1, %entry], [%next, %join]
  %more = icmp ult WORD %n, %threads
  br i1 %more, label %join, label %done
join:
  %at = getelementptr %Pool, ptr %pool, i32 0, i32 11, WORD %n, i32 3
  %thread = load WORD, ptr %at
  call i32 @pthread_join(WORD %thread, ptr null)
  %next = add WORD %n, 1
  br label %count
done:
  call void @free(ptr %pool)
  ret void
}

; Takes the pool for one run, unless there is none or another caller has it.
define internal i1 @claim(ptr %pool) alwaysinline {
entry:
  %none = icmp eq ptr %pool, null
  br i1 %none, label %refuse, label %try
try:
  %in.use = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %before = atomicrmw xchg ptr %in.use, i32 1 acquire
  %free = icmp eq i32 %before, 0
  ret i1 %free
refuse:
  ret i1 false
}

define internal void @release(ptr %pool) alwaysinline {
  %in.use = getelementptr %Pool, ptr %pool, i32 0, i32 2
  store atomic i32 0, ptr %in.use release, align 4
  ret void
}

; Hands out one step, helps with it, and waits for its last chunk.
define internal void @share(ptr %pool, ptr %kernel, ptr %frame, ptr %refs, WORD %tasks) nounwind {
entry:
  %threads = load WORD, ptr %pool
  %plenty = mul WORD %threads, 32
  %chunks = call WORD @llvm.umin(WORD %tasks, WORD %plenty)
  %job.0 = insertvalue %Job poison, ptr %kernel, 0
  %job.1 = insertvalue %Job %job.0, ptr %frame, 1
  %job.2 = insertvalue %Job %job.1, ptr %refs, 2
  %job.3 = insertvalue %Job %job.2, WORD %tasks, 3
  %job.4 = insertvalue %Job %job.3, WORD %chunks, 4
  %job = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %done = getelementptr %Pool, ptr %pool, i32 0, i32 7
  store %Job %job.4, ptr %job
  store atomic WORD 0, ptr %done monotonic, align BYTES
  br label %deal
deal:
  %n = phi WORD [0, %entry], [%next, %deal]
  %next = add WORD %n, 1
  %first = call i64 @portion(WORD %chunks, WORD %n, WORD %threads)
  %end = call i64 @portion(WORD %chunks, WORD %next, WORD %threads)
  %high = shl i64 %end, 32
  %run = or i64 %high, %first
  %cursor = getelementptr %Pool, ptr %pool, i32 0, i32 11, WORD %n
  store atomic i64 %run, ptr %cursor release, align 8
  %more = icmp ult WORD %next, %threads
  br i1 %more, label %deal, label %dealt
dealt:
  fence seq_cst
  %sleepers.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %sleepers = load atomic i32, ptr %sleepers.at seq_cst, align 4
  %asleep = icmp ne i32 %sleepers, 0
  br i1 %asleep, label %rouse, label %work
rouse:
  call void @wake(ptr %pool)
  br label %work
work:
  call void @help(ptr %pool, WORD 0)
  br label %wait
wait:
  %spins = phi i32 [0, %work], [%spun, %idle]
  %finished = load atomic WORD, ptr %done acquire, align BYTES
  %all = icmp eq WORD %finished, %chunks
  br i1 %all, label %exit, label %idle
idle:
  %spun = call i32 @relax(i32 %spins)
  br label %wait
exit:
  ret void
}

; Runs chunks until there are none: thread %self's, then each other's in turn.
define internal void @help(ptr %pool, WORD %self) nounwind {
entry:
  %threads = load atomic WORD, ptr %pool monotonic, align BYTES
  br label %visit
visit:
  %distance = phi WORD [0, %entry], [%distance, %ran], [%further, %leave]
  %count = phi WORD [0, %entry], [%counted, %ran], [%count, %leave]
  %sum = add WORD %self, %distance
  %victim = urem WORD %sum, %threads
  %cursor = getelementptr %Pool, ptr %pool, i32 0, i32 11, WORD %victim
  %worth.trying = call i1 @has_work(ptr %cursor)
  br i1 %worth.trying, label %take, label %leave
take:
  %own = icmp eq WORD %distance, 0
  %change = select i1 %own, i64 1, i64 -4294967296
  %old = atomicrmw add ptr %cursor, i64 %change acq_rel
  %next = and i64 %old, 4294967295
  %end = ashr i64 %old, 32
  %won = icmp slt i64 %next, %end
  br i1 %won, label %run, label %leave
run:
  %last = sub i64 %end, 1
  %picked = select i1 %own, i64 %next, i64 %last
  %chunk = call WORD @narrow(i64 %picked)
  %after = add WORD %chunk, 1
  %job.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %job = load %Job, ptr %job.at
  %kernel = extractvalue %Job %job, 0
  %frame = extractvalue %Job %job, 1
  %refs = extractvalue %Job %job, 2
  %tasks = extractvalue %Job %job, 3
  %chunks = extractvalue %Job %job, 4
  %first.wide = call i64 @portion(WORD %tasks, WORD %chunk, WORD %chunks)
  %stop.wide = call i64 @portion(WORD %tasks, WORD %after, WORD %chunks)
  %first = call WORD @narrow(i64 %first.wide)
  %stop = call WORD @narrow(i64 %stop.wide)
  %header = load %Frame, ptr %frame
  %scratches = extractvalue %Frame %header, 3
  %stride = extractvalue %Frame %header, 4
  %offset = mul WORD %stride, %self
  %scratch = getelementptr i8, ptr %scratches, WORD %offset
  %steps = call WORD @step_count(ptr %frame)
  %cancelled = icmp eq WORD %steps, 0
  br i1 %cancelled, label %ran, label %launch
launch:
  call void %kernel(ptr %frame, ptr %refs, ptr %scratch, WORD %first, WORD %stop)
  br label %ran
ran:
  %counted = add WORD %count, 1
  br label %visit
leave:
  %further = add WORD %distance, 1
  %more = icmp ult WORD %further, %threads
  br i1 %more, label %visit, label %report
report:
  %done = getelementptr %Pool, ptr %pool, i32 0, i32 7
  atomicrmw add ptr %done, WORD %count release
  ret void
}

; A worker watches its own cursor: spinning, then yielding, and after about a millisecond asleep.
define internal ptr @worker(ptr %cursor) nounwind {
entry:
  %pool.at = getelementptr %Cursor, ptr %cursor, i32 0, i32 1
  %self.at = getelementptr %Cursor, ptr %cursor, i32 0, i32 2
  %pool = load ptr, ptr %pool.at
  %self = load WORD, ptr %self.at
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %closing = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %team.at = getelementptr %Cursor, ptr %cursor, i32 0, i32 4
  %team = load WORD, ptr %team.at
  call void @settle(WORD %team)
  br label %watch
watch:
  %spins = phi i32 [0, %entry], [0, %work], [%spun, %idle], [0, %rise]
  %ready = call i1 @has_work(ptr %cursor)
  br i1 %ready, label %work, label %idle
work:
  call void @help(ptr %pool, WORD %self)
  br label %watch
idle:
  %spun = call i32 @relax(i32 %spins)
  %patient = icmp ult i32 %spun, 4000
  br i1 %patient, label %watch, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i32 1 seq_cst
  %late = call i1 @has_work(ptr %cursor)
  %flag = load atomic i32, ptr %closing seq_cst, align 4
  %closed = icmp ne i32 %flag, 0
  %stay.up = or i1 %late, %closed
  br i1 %stay.up, label %rise, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %rise
rise:
  atomicrmw sub ptr %sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br i1 %closed, label %exit, label %watch
exit:
  ret ptr null
}

define internal void @wake(ptr %pool) nounwind {
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 10
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define internal i1 @has_work(ptr %cursor) alwaysinline {
  %run = load atomic i64, ptr %cursor seq_cst, align 8
  %next = and i64 %run, 4294967295
  %end = ashr i64 %run, 32
  %some = icmp slt i64 %next, %end
  ret i1 %some
}

; One moment of waiting: at first on the spot, later by letting others have the core.
define internal i32 @relax(i32 %spins) alwaysinline {
  %early = icmp ult i32 %spins, 1000
  br i1 %early, label %spin, label %yield
spin:
  PAUSE
  br label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  %spun = call i32 @llvm.uadd.sat(i32 %spins, i32 1)
  ret i32 %spun
}

; ceil(whole * part / parts)
define internal i64 @portion(WORD %whole, WORD %part, WORD %parts) alwaysinline {
  %a = WIDEN WORD %whole to i64
  %b = WIDEN WORD %part to i64
  %c = WIDEN WORD %parts to i64
  %product = mul i64 %a, %b
  %above = add i64 %product, %c
  %rounded = sub i64 %above, 1
  %result = udiv i64 %rounded, %c
  ret i64 %result
}

define internal WORD @narrow(i64 %wide) alwaysinline {
  %word = NARROW i64 %wide to WORD
  ret WORD %word
}
