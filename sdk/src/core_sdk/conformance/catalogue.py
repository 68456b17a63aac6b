"""Every case. A name is `family.variant`, where the family is usually the op."""

from . import contractions, elementwise, movement, reductions

CASES = tuple(
    case for part in (elementwise, movement, reductions, contractions) for case in part.cases()
)
