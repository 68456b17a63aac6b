; The HVX sequences that LLVM does not find by itself. A vector is 32 words, whatever it holds.

@hvx.zeros = private constant <32 x i32> zeroinitializer, align 128

; The %size bytes at %at, or zeros unless they are %wanted. It touches only the 128-byte lines that
; hold some of them. Two common sizes have quicker forms, for when they are aligned.
define internal <32 x i32> @hvx.load(ptr %at, i32 %size, i1 %may.cross, i1 %wanted) alwaysinline {
  %p = select i1 %wanted, ptr %at, ptr @hvx.zeros
  %last = sub i32 %size, 1
  %reach = select i1 %may.cross, i32 %last, i32 0
  %end = getelementptr i8, ptr %p, i32 %reach
  %low.at = call ptr @llvm.ptrmask(ptr %p, i32 -128)
  %high.at = call ptr @llvm.ptrmask(ptr %end, i32 -128)
  %low = load <32 x i32>, ptr %low.at, align 128
  %high = load <32 x i32>, ptr %high.at, align 128
  %address = ptrtoint ptr %p to i32
  %bytes = call <32 x i32> @llvm.hexagon.V6.valignb.128B(<32 x i32> %high, <32 x i32> %low, i32 %address)
  ret <32 x i32> %bytes
}

define internal <32 x i32> @hvx.load.128(ptr %at, i32, i1, i1 %wanted) alwaysinline {
  %p = select i1 %wanted, ptr %at, ptr @hvx.zeros
  %line = load <32 x i32>, ptr %p, align 128
  ret <32 x i32> %line
}

; If only a dot reads this, the word never leaves its scalar register.
define internal <32 x i32> @hvx.load.4(ptr %at, i32, i1, i1 %wanted) alwaysinline {
  %p = select i1 %wanted, ptr %at, ptr @hvx.zeros
  %word = load i32, ptr %p, align 4
  %bytes = insertelement <32 x i32> zeroinitializer, i32 %word, i32 0
  ret <32 x i32> %bytes
}

; Writes the first %size bytes of %v at %p: rotated into place, through a mask for each line.
define internal void @hvx.store(<32 x i32> %v, ptr %p, i32 %size, i1 %may.cross) alwaysinline {
  %address = ptrtoint ptr %p to i32
  %placed = call <32 x i32> @llvm.hexagon.V6.vlalignb.128B(<32 x i32> %v, <32 x i32> %v, i32 %address)
  %offset = and i32 %address, 127
  %byte = trunc i32 %offset to i8
  %start = insertelement <1 x i8> poison, i8 %byte, i32 0
  %starts = shufflevector <1 x i8> %start, <1 x i8> poison, <128 x i32> zeroinitializer
  %lanes = call <128 x i8> @llvm.stepvector.v128i8()
  %ranks = sub <128 x i8> %lanes, %starts
  %size.8 = trunc i32 %size to i8
  %size.1 = insertelement <1 x i8> poison, i8 %size.8, i32 0
  %sizes = shufflevector <1 x i8> %size.1, <1 x i8> poison, <128 x i32> zeroinitializer
  %first = icmp ult <128 x i8> %ranks, %sizes
  call void @llvm.hexagon.V6.vS32b.qpred.ai.128B(<128 x i1> %first, ptr %p, <32 x i32> %placed)
  br i1 %may.cross, label %cross, label %done
cross:
  %wrapped = xor <128 x i8> %sizes, splat (i8 128)
  %second = icmp slt <128 x i8> %ranks, %wrapped
  %last = sub i32 %size, 1
  %end = getelementptr i8, ptr %p, i32 %last
  call void @llvm.hexagon.V6.vS32b.qpred.ai.128B(<128 x i1> %second, ptr %end, <32 x i32> %placed)
  br label %done
done:
  ret void
}

; The first 32 bytes as words, and back.
define internal <32 x i32> @hvx.widen.uint8(<32 x i32> %v) alwaysinline {
  %pair = call <64 x i32> @llvm.hexagon.V6.vunpackub.128B(<32 x i32> %v)
  %halves = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %pair)
  %wide = call <64 x i32> @llvm.hexagon.V6.vunpackuh.128B(<32 x i32> %halves)
  %words = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %wide)
  ret <32 x i32> %words
}

define internal <32 x i32> @hvx.widen.int8(<32 x i32> %v) alwaysinline {
  %pair = call <64 x i32> @llvm.hexagon.V6.vunpackb.128B(<32 x i32> %v)
  %halves = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %pair)
  %wide = call <64 x i32> @llvm.hexagon.V6.vunpackh.128B(<32 x i32> %halves)
  %words = call <32 x i32> @llvm.hexagon.V6.lo.128B(<64 x i32> %wide)
  ret <32 x i32> %words
}

define internal <32 x i32> @hvx.narrow(<32 x i32> %v) alwaysinline {
  %bytes = call <32 x i32> @llvm.hexagon.V6.vdealb4w.128B(<32 x i32> %v, <32 x i32> %v)
  ret <32 x i32> %bytes
}

; a * b >> 31
define internal <32 x i32> @hvx.multiply_high(<32 x i32> %a, <32 x i32> %b) alwaysinline {
  %low = call <32 x i32> @llvm.hexagon.V6.vmpyewuh.128B(<32 x i32> %a, <32 x i32> %b)
  %high = call <32 x i32> @llvm.hexagon.V6.vmpyowh.sacc.128B(<32 x i32> %low, <32 x i32> %a, <32 x i32> %b)
  ret <32 x i32> %high
}

; total + a * b, where b fits in 16 bits
define internal <32 x i32> @hvx.multiply_add(<32 x i32> %total, <32 x i32> %a, <32 x i32> %b) alwaysinline {
  %sums = call <32 x i32> @llvm.hexagon.V6.vmpyiewh.acc.128B(<32 x i32> %total, <32 x i32> %a, <32 x i32> %b)
  ret <32 x i32> %sums
}

define internal <32 x i32> @hvx.dot.uint8(<32 x i32> %total, <128 x i8> %a, <128 x i8> %b) alwaysinline {
  %lefts = bitcast <128 x i8> %a to <32 x i32>
  %left = extractelement <32 x i32> %lefts, i32 0
  %right = bitcast <128 x i8> %b to <32 x i32>
  %sums = call <32 x i32> @llvm.hexagon.V6.vrmpyub.acc.128B(<32 x i32> %total, <32 x i32> %right, i32 %left)
  ret <32 x i32> %sums
}

define internal <32 x i32> @hvx.dot.int8(<32 x i32> %total, <128 x i8> %a, <128 x i8> %b) alwaysinline {
  %lefts = bitcast <128 x i8> %a to <32 x i32>
  %left = extractelement <32 x i32> %lefts, i32 0
  %right = bitcast <128 x i8> %b to <32 x i32>
  %sums = call <32 x i32> @llvm.hexagon.V6.vrmpybus.acc.128B(<32 x i32> %total, <32 x i32> %right, i32 %left)
  ret <32 x i32> %sums
}
