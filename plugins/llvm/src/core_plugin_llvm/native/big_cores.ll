; Keeps a worker on the fastest cores that can hold all %threads: a step waits for its slowest chunk.
; A core is left out if as many others that the worker may use have a higher top frequency.

@speed.path = private constant [55 x i8] c"/sys/devices/system/cpu/cpu%d/cpufreq/cpuinfo_max_freq\00"
@speed.mode = private constant [3 x i8] c"re\00"
@speed.format = private constant [3 x i8] c"%u\00"

declare i32 @sched_getaffinity(i32, WORD, ptr)
declare i32 @sched_setaffinity(i32, WORD, ptr)
declare i32 @snprintf(ptr, WORD, ptr, ...)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)

define internal void @settle(WORD %threads) nounwind {
entry:
  %mask = alloca i64
  %speeds = alloca <64 x i32>, align 4
  %path = alloca [64 x i8]
  store <64 x i32> zeroinitializer, ptr %speeds, align 4
  store i64 0, ptr %mask
  call i32 @sched_getaffinity(i32 0, WORD 8, ptr %mask)
  %allowed = load i64, ptr %mask
  br label %survey
survey:
  %unread = phi i64 [%allowed, %entry], [%rest, %open], [%rest, %read]
  %surveyed = icmp eq i64 %unread, 0
  br i1 %surveyed, label %rank, label %open
open:
  %cpu.wide = call i64 @llvm.cttz(i64 %unread, i1 true)
  %cpu = trunc i64 %cpu.wide to i32
  %bit = shl i64 1, %cpu.wide
  %rest = xor i64 %unread, %bit
  call i32 (ptr, WORD, ptr, ...) @snprintf(ptr %path, WORD 64, ptr @speed.path, i32 %cpu)
  %file = call ptr @fopen(ptr %path, ptr @speed.mode)
  %silent = icmp eq ptr %file, null
  br i1 %silent, label %survey, label %read
read:
  %speed.at = getelementptr i32, ptr %speeds, i32 %cpu
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @speed.format, ptr %speed.at)
  call i32 @fclose(ptr %file)
  br label %survey
rank:
  %n = phi i64 [0, %survey], [%next, %rank]
  %chosen = phi i64 [%allowed, %survey], [%kept, %rank]
  %all = load <64 x i32>, ptr %speeds, align 4
  %own.at = getelementptr i32, ptr %speeds, i64 %n
  %own = load <1 x i32>, ptr %own.at, align 4
  %owns = shufflevector <1 x i32> %own, <1 x i32> poison, <64 x i32> zeroinitializer
  %faster = icmp ugt <64 x i32> %all, %owns
  %ones = zext <64 x i1> %faster to <64 x WORD>
  %rivals = call WORD @llvm.vector.reduce.add(<64 x WORD> %ones)
  %spare = icmp uge WORD %rivals, %threads
  %spare.wide = zext i1 %spare to i64
  %dropped = shl i64 %spare.wide, %n
  %others = xor i64 %dropped, -1
  %kept = and i64 %chosen, %others
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, 64
  br i1 %more, label %rank, label %compare
compare:
  %same = icmp eq i64 %kept, %allowed
  br i1 %same, label %done, label %move
move:
  store i64 %kept, ptr %mask
  call i32 @sched_setaffinity(i32 0, WORD 8, ptr %mask)
  br label %done
done:
  ret void
}
