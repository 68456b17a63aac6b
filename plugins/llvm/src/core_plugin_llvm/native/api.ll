; The C API of a model, over the runtime, with heap.ll or arena.ll. api.py fills in each blank, and
; defines @api.steps, @api.header and @api.checks.
;
; A model is one block: the address to free, its frame, a byte for each check, the arena, and each
; thread's scratch memory.

@api.damaged = private constant ${damaged}
@api.misaligned = private constant ${misaligned}
@api.askew = private constant ${askew}

%Model = type { ptr, [${frame_words} x ptr], [${checks} x i8] }

; Why these weights will not do, or null.
define internal ptr @api.objection(ptr %weights, WORD %size) nounwind {
entry:
  %whole = icmp eq WORD %size, ${weights_bytes}
  br i1 %whole, label %compare, label %damaged
compare:
  %found = load i384, ptr %weights, align 1
  %expected = load i384, ptr @api.header, align 1
  %same = icmp eq i384 %found, %expected
  br i1 %same, label %align, label %damaged
align:
  %address = ptrtoint ptr %weights to WORD
  %excess = and WORD %address, 127
  %aligned = icmp eq WORD %excess, 0
  %problem = select i1 %aligned, ptr null, ptr @api.misaligned
  ret ptr %problem
damaged:
  ret ptr @api.damaged
}

; Makes a model in a block.
define internal ptr @api.make(ptr %block, ptr %weights, ptr %pool) nounwind {
  %beyond = getelementptr i8, ptr %block, WORD 127
  %model = call ptr @llvm.ptrmask(ptr %beyond, WORD -128)
  store ptr %block, ptr %model
  %arena = getelementptr i8, ptr %model, WORD ${arena_at}
  %scratch = getelementptr i8, ptr %arena, WORD ${arena_bytes}
  %constants = getelementptr i8, ptr %weights, WORD 128
  call void @set(ptr %model, i32 ${POOL}, ptr %pool)
  call void @set(ptr %model, i32 ${STEPS}, ptr @api.steps)
  call void @set(ptr %model, i32 ${STEP_COUNT}, ptr inttoptr (WORD ${steps} to ptr))
  call void @set(ptr %model, i32 ${SCRATCH}, ptr %scratch)
  call void @set(ptr %model, i32 ${SCRATCH_STRIDE}, ptr inttoptr (WORD ${scratch_bytes} to ptr))
  call void @set(ptr %model, i32 ${CLOCK}, ptr null)
  call void @set(ptr %model, i32 ${ARENA}, ptr %arena)
  call void @set(ptr %model, i32 ${CONSTANTS}, ptr %constants)
  ret ptr %model
}

define ${public} ptr @${name}_run(ptr %model, ptr %inputs, ptr %outputs) nounwind {
entry:
  %frame = getelementptr %Model, ptr %model, i32 0, i32 1
  %flags = getelementptr %Model, ptr %model, i32 0, i32 2
  ${arguments}
  %excess = and WORD %bits, ${alignment_mask}
  %aligned = icmp eq WORD %excess, 0
  br i1 %aligned, label %run, label %askew
askew:
  ret ptr @api.askew
run:
  %failure = call ptr @${companion}_guard(ptr %frame, ptr @core_run)
  %sound = icmp eq ptr %failure, null
  br i1 %sound, label %judge, label %done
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
  ret ptr %failure
}

define ${public} void @${name}_trace(ptr %model, ptr %hook, ptr %context) nounwind {
  call void @set(ptr %model, i32 ${CLOCK}, ptr %hook)
  call void @set(ptr %model, i32 ${TICKS}, ptr %context)
  ret void
}

define internal void @set(ptr %model, i32 %slot, ptr %value) alwaysinline {
  %at = getelementptr %Model, ptr %model, i32 0, i32 1, i32 %slot
  store ptr %value, ptr %at
  ret void
}

; Puts the nth address in the frame, and merges it into %bits.
define internal WORD @pass(ptr %model, i32 %slot, ptr %addresses, i32 %n, WORD %bits) alwaysinline {
  %at = getelementptr ptr, ptr %addresses, i32 %n
  %address = load ptr, ptr %at
  call void @set(ptr %model, i32 %slot, ptr %address)
  %own = ptrtoint ptr %address to WORD
  %merged = or WORD %bits, %own
  ret WORD %merged
}
