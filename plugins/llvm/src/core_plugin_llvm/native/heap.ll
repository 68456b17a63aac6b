; Opens and closes a model on the heap. Functions marked #0 run on any CPU of the architecture.

@api.exhausted = private constant ${exhausted}

define ${public} ptr @${name}_open(ptr %result, ptr %weights, WORD %size, i32 %wanted) #0 {
entry:
  store ptr null, ptr %result
  %lacking = call ptr @api.lacking()
  %able = icmp eq ptr %lacking, null
  br i1 %able, label %open, label %refuse
open:
  %problem = call ptr @api.open(ptr %result, ptr %weights, WORD %size, i32 %wanted)
  ret ptr %problem
refuse:
  ret ptr %lacking
}

define internal ptr @api.open(ptr %result, ptr %weights, WORD %size, i32 %wanted) nounwind {
entry:
  %objection = call ptr @api.objection(ptr %weights, WORD %size)
  %fine = icmp eq ptr %objection, null
  br i1 %fine, label %allocate, label %refuse
allocate:
  %some = call i32 @llvm.smax(i32 %wanted, i32 1)
  %few = call i32 @llvm.smin(i32 %some, i32 ${max_threads})
  %few.wide = zext i32 %few to i64
  %threads = NARROW i64 %few.wide to WORD
  %scratch.bytes = mul WORD %threads, ${scratch_bytes}
  %bytes = add WORD %scratch.bytes, ${fixed_bytes}
  %block = call ptr @calloc(WORD 1, WORD %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %exhausted, label %fill
fill:
  ${advise}
  %pool = call ptr @core_pool_open(WORD %threads)
  %model = call ptr @api.make(ptr %block, ptr %weights, ptr %pool)
  %frame = getelementptr %Model, ptr %model, i32 0, i32 1
  %problem = call ptr @${companion}_open(ptr %frame, i32 %few)
  %opened = icmp eq ptr %problem, null
  br i1 %opened, label %give, label %undo
give:
  store ptr %model, ptr %result
  ret ptr null
undo:
  call void @${name}_close(ptr %model)
  ret ptr %problem
refuse:
  ret ptr %objection
exhausted:
  ret ptr @api.exhausted
}

define ${public} void @${name}_close(ptr %model) #0 {
entry:
  %nothing = icmp eq ptr %model, null
  br i1 %nothing, label %done, label %inspect
inspect:
  %frame = getelementptr %Model, ptr %model, i32 0, i32 1
  call void @${companion}_close(ptr %frame)
  %pool.at = getelementptr ptr, ptr %frame, i32 ${POOL}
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
declare i32 @madvise(ptr, WORD, i32)
define internal void @advise(ptr %block, WORD %bytes) alwaysinline {
  %beyond = getelementptr i8, ptr %block, WORD 65535
  %page = call ptr @llvm.ptrmask(ptr %beyond, WORD -65536)
  %rest = sub WORD %bytes, 131072
  call i32 @madvise(ptr %page, WORD %rest, i32 14)
  ret void
}
