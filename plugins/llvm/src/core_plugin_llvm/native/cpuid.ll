; The features of an x86 CPU. AVX and AVX-512 count only if the system saves their registers.

; cpuid(leaf, subleaf, ptr eax_to_edx) and xgetbv(0), as bytes: llvmlite assembles only for its host.
;   mov r8, rdx; mov r9, rbx; mov eax, edi; mov ecx, esi; cpuid
;   mov [r8], eax; mov [r8+4], ebx; mov [r8+8], ecx; mov [r8+12], edx; mov rbx, r9; ret
define internal x86_64_sysvcc void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers) naked noinline prologue
  [31 x i8] c"\49\89\D0\49\89\D9\89\F8\89\F1\0F\A2\41\89\00\41\89\58\04\41\89\48\08\41\89\50\0C\4C\89\CB\C3" {
  unreachable
}
;   xor ecx, ecx; xgetbv; ret
define internal x86_64_sysvcc i32 @xgetbv() naked noinline prologue [6 x i8] c"\31\C9\0F\01\D0\C3" {
  unreachable
}

; Register %n of a leaf, or 0 if the CPU's leaves end before it.
define internal i32 @leaf(i32 %leaf, i32 %subleaf, i32 %n) #0 {
  %registers = alloca [4 x i32]
  %first = and i32 %leaf, u0x80000000
  call x86_64_sysvcc void @cpuid(i32 %first, i32 0, ptr %registers)
  %last = load i32, ptr %registers
  call x86_64_sysvcc void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %at = getelementptr i32, ptr %registers, i32 %n
  %bits = load i32, ptr %at
  %exists = icmp ule i32 %leaf, %last
  %known = select i1 %exists, i32 %bits, i32 0
  ret i32 %known
}

; %bits without %feature, unless the system saves every register that %state names.
define internal i32 @if_saved(i32 %bits, i32 %feature, i32 %state) #0 {
entry:
  %basic = call i32 @leaf(i32 1, i32 0, i32 2)
  %osxsave = and i32 %basic, u0x8000000
  %can.ask = icmp ne i32 %osxsave, 0
  br i1 %can.ask, label %ask, label %drop
ask:
  %saved = call x86_64_sysvcc i32 @xgetbv()
  %both = and i32 %saved, %state
  %all = icmp eq i32 %both, %state
  br i1 %all, label %keep, label %drop
keep:
  ret i32 %bits
drop:
  %others = xor i32 %feature, -1
  %rest = and i32 %bits, %others
  ret i32 %rest
}
