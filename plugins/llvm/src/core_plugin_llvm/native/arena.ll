; Makes a model in the caller's memory, for a machine with no heap.

@api.cramped = private constant ${cramped}

define ptr @${name}_init(ptr %result, ptr %weights, WORD %size, ptr %block, WORD %bytes) nounwind {
entry:
  store ptr null, ptr %result
  %objection = call ptr @api.objection(ptr %weights, WORD %size)
  %roomy = icmp uge WORD %bytes, ${total_bytes}
  %problem = select i1 %roomy, ptr %objection, ptr @api.cramped
  %fine = icmp eq ptr %problem, null
  br i1 %fine, label %fill, label %done
fill:
  %model = call ptr @api.make(ptr %block, ptr %weights, ptr null)
  store ptr %model, ptr %result
  br label %done
done:
  ret ptr %problem
}
