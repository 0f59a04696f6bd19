/* Microsoft's functions number the flags otherwise than mingw-w64's header does. */
#ifndef HALFOPS_TESTS_FENV_H
#define HALFOPS_TESTS_FENV_H

enum { FE_INEXACT = 1, FE_UNDERFLOW = 2, FE_OVERFLOW = 4, FE_DIVBYZERO = 8, FE_INVALID = 16 };
enum { FE_ALL_EXCEPT = 31 };

int feclearexcept(int flags);
int fetestexcept(int flags);

#endif
