; The threads that pool.ll calls for, from kernel32. A lock or a condition of zeros is ready for use.

declare i32 @SwitchToThread()
declare ptr @CreateThread(ptr, WORD, ptr, ptr, i32, ptr)
declare i32 @WaitForSingleObject(WORD, i32)
declare i32 @CloseHandle(WORD)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeAllConditionVariable(ptr)

define internal i32 @pthread_mutex_init(ptr %mutex, ptr %attributes) alwaysinline { ret i32 0 }
define internal i32 @pthread_cond_init(ptr %condition, ptr %attributes) alwaysinline { ret i32 0 }

define internal i32 @sched_yield() alwaysinline {
  call i32 @SwitchToThread()
  ret i32 0
}

define internal i32 @pthread_create(ptr %result, ptr %attributes, ptr %function, ptr %argument) alwaysinline {
  %thread = call ptr @CreateThread(ptr null, WORD 0, ptr %function, ptr %argument, i32 0, ptr null)
  store ptr %thread, ptr %result
  %failed = icmp eq ptr %thread, null
  %error = zext i1 %failed to i32
  ret i32 %error
}

define internal i32 @pthread_join(WORD %thread, ptr %result) alwaysinline {
  call i32 @WaitForSingleObject(WORD %thread, i32 -1)
  call i32 @CloseHandle(WORD %thread)
  ret i32 0
}

define internal i32 @pthread_mutex_lock(ptr %mutex) alwaysinline {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret i32 0
}

define internal i32 @pthread_mutex_unlock(ptr %mutex) alwaysinline {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret i32 0
}

define internal i32 @pthread_cond_wait(ptr %condition, ptr %mutex) alwaysinline {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)
  ret i32 0
}

define internal i32 @pthread_cond_broadcast(ptr %condition) alwaysinline {
  call void @WakeAllConditionVariable(ptr %condition)
  ret i32 0
}
