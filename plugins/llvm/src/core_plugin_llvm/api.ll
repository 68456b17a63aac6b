; The C API of a model, over the runtime. api.py fills in each blank, and defines @api.steps,
; @api.header and @api.checks.
;
; A model is one block: the address to free, its frame, a byte for each check, the arena, and each
; thread's scratch memory.

@api.damaged = private constant ${damaged}
@api.misaligned = private constant ${misaligned}
@api.askew = private constant ${askew}
@api.exhausted = private constant ${exhausted}

%Model = type { ptr, [${frame_words} x ptr], [${checks} x i8] }

define ptr @${name}_open(ptr %result, ptr %weights, ${word} %size, i32 %wanted) nounwind {
entry:
  store ptr null, ptr %result
  %whole = icmp eq ${word} %size, ${weights_bytes}
  br i1 %whole, label %compare, label %damaged
compare:
  %found = load i384, ptr %weights, align 1
  %expected = load i384, ptr @api.header, align 1
  %same = icmp eq i384 %found, %expected
  br i1 %same, label %align, label %damaged
align:
  %address = ptrtoint ptr %weights to ${word}
  %excess = and ${word} %address, 127
  %aligned = icmp eq ${word} %excess, 0
  br i1 %aligned, label %allocate, label %misaligned
allocate:
  %some = call i32 @llvm.smax(i32 %wanted, i32 1)
  %few = call i32 @llvm.smin(i32 %some, i32 ${max_threads})
  %threads = ${widen} i32 %few to ${word}
  %scratch.bytes = mul ${word} %threads, ${scratch_bytes}
  %bytes = add ${word} %scratch.bytes, ${fixed_bytes}
  %block = call ptr @calloc(${word} 1, ${word} %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %exhausted, label %fill
fill:
  %beyond = getelementptr i8, ptr %block, ${word} 127
  %model = call ptr @llvm.ptrmask(ptr %beyond, ${word} -128)
  ${advise}
  store ptr %block, ptr %model
  %pool = call ptr @core_pool_open(${word} %threads)
  %arena = getelementptr i8, ptr %model, ${word} ${arena_at}
  %scratch = getelementptr i8, ptr %arena, ${word} ${arena_bytes}
  %constants = getelementptr i8, ptr %weights, ${word} 128
  call void @set(ptr %model, i32 ${POOL}, ptr %pool)
  call void @set(ptr %model, i32 ${STEPS}, ptr @api.steps)
  call void @set(ptr %model, i32 ${STEP_COUNT}, ptr inttoptr (${word} ${steps} to ptr))
  call void @set(ptr %model, i32 ${SCRATCH}, ptr %scratch)
  call void @set(ptr %model, i32 ${SCRATCH_STRIDE}, ptr inttoptr (${word} ${scratch_bytes} to ptr))
  call void @set(ptr %model, i32 ${ARENA}, ptr %arena)
  call void @set(ptr %model, i32 ${CONSTANTS}, ptr %constants)
  store ptr %model, ptr %result
  ret ptr null
damaged:
  ret ptr @api.damaged
misaligned:
  ret ptr @api.misaligned
exhausted:
  ret ptr @api.exhausted
}

define ptr @${name}_run(ptr %model, ptr %inputs, ptr %outputs) nounwind {
entry:
  %frame = getelementptr %Model, ptr %model, i32 0, i32 1
  %flags = getelementptr %Model, ptr %model, i32 0, i32 2
  ${arguments}
  %excess = and ${word} %bits, ${alignment_mask}
  %aligned = icmp eq ${word} %excess, 0
  br i1 %aligned, label %run, label %askew
askew:
  ret ptr @api.askew
run:
  call void @core_run(ptr %frame)
  br label %judge
judge:
  %left = phi i32 [${checks}, %run], [%n, %read]
  %passed = icmp eq i32 %left, 0
  br i1 %passed, label %done, label %read
read:
  %n = sub i32 %left, 1
  %flag.at = getelementptr i8, ptr %flags, i32 %n
  %flag = load i8, ptr %flag.at
  %holds = icmp ne i8 %flag, 0
  br i1 %holds, label %judge, label %refuse
refuse:
  %message.at = getelementptr ptr, ptr @api.checks, i32 %n
  %message = load ptr, ptr %message.at
  ret ptr %message
done:
  ret ptr null
}

define void @${name}_trace(ptr %model, ptr %hook, ptr %context) nounwind {
  call void @set(ptr %model, i32 ${CLOCK}, ptr %hook)
  call void @set(ptr %model, i32 ${TICKS}, ptr %context)
  ret void
}

define void @${name}_close(ptr %model) nounwind {
entry:
  %nothing = icmp eq ptr %model, null
  br i1 %nothing, label %done, label %inspect
inspect:
  %pool.at = getelementptr %Model, ptr %model, i32 0, i32 1, i32 ${POOL}
  %pool = load ptr, ptr %pool.at
  %alone = icmp eq ptr %pool, null
  br i1 %alone, label %release, label %join
join:
  call void @core_pool_close(ptr %pool)
  br label %release
release:
  %block = load ptr, ptr %model
  call void @free(ptr %block)
  br label %done
done:
  ret void
}

; Asks Linux for huge pages, as NumPy does for the arena of a module that runs in Python.
declare i32 @madvise(ptr, ${word}, i32)
define internal void @advise(ptr %block, ${word} %bytes) alwaysinline {
  %beyond = getelementptr i8, ptr %block, ${word} 65535
  %page = call ptr @llvm.ptrmask(ptr %beyond, ${word} -65536)
  %rest = sub ${word} %bytes, 131072
  call i32 @madvise(ptr %page, ${word} %rest, i32 14)
  ret void
}

define internal void @set(ptr %model, i32 %slot, ptr %value) alwaysinline {
  %at = getelementptr %Model, ptr %model, i32 0, i32 1, i32 %slot
  store ptr %value, ptr %at
  ret void
}

; Puts the nth address in the frame, and merges it into %bits.
define internal ${word} @pass(ptr %model, i32 %slot, ptr %addresses, i32 %n, ${word} %bits) alwaysinline {
  %at = getelementptr ptr, ptr %addresses, i32 %n
  %address = load ptr, ptr %at
  call void @set(ptr %model, i32 %slot, ptr %address)
  %own = ptrtoint ptr %address to ${word}
  %merged = or ${word} %bits, %own
  ret ${word} %merged
}
