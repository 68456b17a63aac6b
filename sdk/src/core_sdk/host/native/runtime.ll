; Runs a table of kernels, with pool.ll or alone.ll. In this folder's files, runtime.py fills in the
; words in capitals.

; The caller's frame; the addresses that kernels' arguments refer to follow it.
%Frame = type { ptr, ptr, WORD, ptr, WORD, ptr, ptr } ; pool, steps, count, scratch, stride, clock, ticks
%Step = type { ptr, WORD, WORD, WORD, [0 x WORD] }    ; kernel, tasks, marks, words of refs, refs

; A step's marks are 1 if threads share it, and 2 if its refs end with a jump: the slot and the offset
; of a bool, the value for which it is taken, and the number and the first word of the step that it leads to.
%Jump = type { WORD, WORD, WORD, WORD, WORD }

declare ptr @calloc(WORD, WORD)
declare void @free(ptr)

; Runs every step. With no pool, or one that another caller has, it works alone. With a clock, it
; calls clock(ticks, n) before step n and after the last. Setting the frame's count to 0 cancels it.
define void @core_run(ptr %frame) nounwind {
entry:
  %header = load %Frame, ptr %frame
  %pool = extractvalue %Frame %header, 0
  %steps = extractvalue %Frame %header, 1
  %scratch = extractvalue %Frame %header, 3
  %clock = extractvalue %Frame %header, 5
  %ticks = extractvalue %Frame %header, 6
  %pooled = call i1 @claim(ptr %pool)
  %timed = icmp ne ptr %clock, null
  br label %loop
loop:
  %n = phi WORD [0, %entry], [%next, %advance], [%onward, %jump]
  %step = phi ptr [%steps, %entry], [%following, %advance], [%target, %jump]
  br i1 %timed, label %tick, label %test
tick:
  call void %clock(ptr %ticks, WORD %n)
  br label %test
test:
  %count = call WORD @step_count(ptr %frame)
  %more = icmp ult WORD %n, %count
  br i1 %more, label %launch, label %finish
launch:
  %fields = load { ptr, WORD, WORD, WORD }, ptr %step
  %kernel = extractvalue { ptr, WORD, WORD, WORD } %fields, 0
  %tasks = extractvalue { ptr, WORD, WORD, WORD } %fields, 1
  %marks = extractvalue { ptr, WORD, WORD, WORD } %fields, 2
  %shared = and WORD %marks, 1
  %words = extractvalue { ptr, WORD, WORD, WORD } %fields, 3
  %refs = getelementptr %Step, ptr %step, i32 0, i32 4
  %worthwhile = icmp ne WORD %shared, 0
  %together = and i1 %worthwhile, %pooled
  br i1 %together, label %parallel, label %serial
parallel:
  call void @share(ptr %pool, ptr %kernel, ptr %frame, ptr %refs, WORD %tasks)
  br label %advance
serial:
  call void %kernel(ptr %frame, ptr %refs, ptr %scratch, WORD 0, WORD %tasks)
  br label %advance
advance:
  %next = add WORD %n, 1
  %following = getelementptr WORD, ptr %refs, WORD %words
  %plain = icmp ult WORD %marks, 2
  br i1 %plain, label %loop, label %jump
jump:
  %last = sub WORD %words, 5
  %ending = getelementptr WORD, ptr %refs, WORD %last
  %leap = load %Jump, ptr %ending
  %slot = extractvalue %Jump %leap, 0
  %offset = extractvalue %Jump %leap, 1
  %wanted = extractvalue %Jump %leap, 2
  %number = extractvalue %Jump %leap, 3
  %word = extractvalue %Jump %leap, 4
  %holder = getelementptr ptr, ptr %frame, WORD %slot
  %base = load ptr, ptr %holder
  %place = getelementptr i8, ptr %base, WORD %offset
  %byte = load i8, ptr %place
  %flag = zext i8 %byte to WORD
  %taken = icmp eq WORD %flag, %wanted
  %there = getelementptr WORD, ptr %steps, WORD %word
  %onward = select i1 %taken, WORD %number, WORD %next
  %target = select i1 %taken, ptr %there, ptr %following
  br label %loop
finish:
  br i1 %pooled, label %release, label %done
release:
  call void @release(ptr %pool)
  br label %done
done:
  ret void
}

define internal WORD @step_count(ptr %frame) alwaysinline {
  %at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %count = load volatile WORD, ptr %at
  ret WORD %count
}
