/* Microsoft's complex numbers are structs, and NumPy's headers name them. */
#if defined(_MSC_VER)
typedef struct {
    float _Val[2];
} _Fcomplex;
typedef struct {
    double _Val[2];
} _Dcomplex;
typedef struct {
    long double _Val[2];
} _Lcomplex;

float crealf(_Fcomplex z), cimagf(_Fcomplex z);
double creal(_Dcomplex z), cimag(_Dcomplex z);
long double creall(_Lcomplex z), cimagl(_Lcomplex z);
#else
#include_next <complex.h>
#endif
