"""Wigner's 3j symbols by Racah's formula, for direct sums."""

from fractions import Fraction
from functools import cache
from math import factorial, pi, prod, sqrt


@cache
def wigner_3j(a, b, c, x, y, z):
    if x + y + z or not abs(a - b) <= c <= a + b or abs(x) > a or abs(y) > b or abs(z) > c:
        return 0.0
    total = Fraction(0)
    for k in range(max(0, b - c - x, a - c + y), min(a + b - c, a - x, b + y) + 1):
        total += Fraction(
            (-1) ** k, prod(map(factorial, (k, c - b + k + x, c - a + k - y, a + b - c - k, a - k - x, b - k + y)))
        )
    sides = (a + b - c, a - b + c, b + c - a, a + x, a - x, b + y, b - y, c + z, c - z)
    return (-1) ** (a - b - z) * float(total) * sqrt(Fraction(prod(map(factorial, sides)), factorial(a + b + c + 1)))


def lensing_coupling(seen, phi, source, spin):
    """F of Hu (2000): how a potential's multipole carries a source's into an observed one."""
    squares = phi * (phi + 1) + source * (source + 1) - seen * (seen + 1)
    modes = (2 * seen + 1) * (2 * phi + 1) * (2 * source + 1)
    return squares * sqrt(modes / (16 * pi)) * wigner_3j(seen, phi, source, spin, 0, -spin)
