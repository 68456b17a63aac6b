; In place of pool.ll, for a model on one thread: there is never a pool.

define internal ptr @core_pool_open(WORD %wanted) alwaysinline { ret ptr null }
define internal void @core_pool_close(ptr %pool) alwaysinline { ret void }
define internal i1 @claim(ptr %pool) alwaysinline { ret i1 false }
define internal void @release(ptr %pool) alwaysinline { ret void }
define internal void @share(ptr %pool, ptr %kernel, ptr %frame, ptr %refs, WORD %tasks) alwaysinline {
  ret void
}
