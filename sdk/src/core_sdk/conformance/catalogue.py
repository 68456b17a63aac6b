"""Every case. A name is `family.variant`, where the family is usually the op."""

from . import contractions, elementwise, movement, procedures, reductions

CASES = tuple(
    case for part in (elementwise, movement, reductions, contractions, procedures) for case in part.cases()
)
