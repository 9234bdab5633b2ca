"""What is true of an operator beside its value. Its rule says it, and everything else asks."""

from __future__ import annotations

from enum import Flag, auto


class Trait(Flag):
    NONE = 0

    # It computes nothing

    #: Each result element is an element of an operand, or a fill.
    MOVES = auto()
    #: It moves no element from its place in row-major order.
    RESHAPES = auto()
    #: An index decides only what lands in its own place of the result.
    LOOKS_UP = auto()
    #: Each result element is the matching one of some operand, as with a mask or a limit.
    SELECTS = auto()
    #: It changes the dtype or the device.
    CAST = auto()
    COPIES = MOVES | CAST

    # Arithmetic on each element

    #: It adds or subtracts two terms, so a chain of such steps may go in any order.
    ADDS = auto()
    #: It adds a term of its own making to an operand, as `addcmul` and `addmm` do.
    UPDATES = auto()
    ACCUMULATES = ADDS | UPDATES
    NEGATES = auto()
    MULTIPLIES = auto()
    DIVIDES = auto()
    SCALES = MULTIPLIES | DIVIDES
    #: Given a value and its rounded copy, it shows the rounding error.
    CONTRASTS = auto()

    # Many terms

    #: It is a product of matrices at heart, as convolution and attention are.
    PRODUCT = auto()
    #: A forward one, which a kernel may do by FFT or by Winograd's method.
    CONVOLUTION = auto()
    #: Fused attention, or its gradient.
    ATTENTION = auto()
    #: It adds up the elements along some dimensions, or their squares or exponentials.
    REDUCTION = auto()
    #: It multiplies the elements along some dimensions.
    RUNNING_PRODUCT = auto()
    #: Its result is about 1 in size, however large its operands are.
    NORMALISES = auto()
    SOFTMAX = auto()
    SOFTMAX_GRADIENT = auto()

    # Jumps and poles

    #: It rounds each element to one of a few values. Its inner roundings may decide to which.
    DECIDES = auto()
    #: It is constant between its jumps, though it is no rounding.
    STEPPED = auto()
    #: It jumps where an operand crosses a threshold, as the gradient of `relu` does.
    JUMPS = auto()
    #: It asks only whether a value is NaN or infinite, which no rounding changes.
    TESTS_RANGE = auto()
    #: It gives an infinity at a finite point, which is no overflow.
    POLE = auto()

    # How it rounds

    #: On exact operands of one dtype, it rounds nothing.
    EXACT = auto()
    #: Its result depends on the format that its operand is stored in.
    READS_BITS = auto()
    #: It is zero at 1, as a logarithm is, and so a subtraction in disguise.
    ZERO_AT_ONE = auto()
    #: It subtracts nothing, so digits that it loses are lost to underflow.
    NEVER_CANCELS = auto()
    #: A sound kernel rounds nothing but its result, however much the formula cancels.
    ROUNDS_ONCE = auto()
    #: It reads tensors that a forward step kept in its operands' dtype, whatever its own is.
    RESUMES = auto()
