/* Microsoft's headers come only with Visual Studio, so clang-cl gets those of mingw-w64. They need
 * __GNUC__, which halfops, Python and NumPy must not see: on Windows clang-cl lacks it. */
#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <io.h>
#include <limits.h>
#include <math.h>
#include <process.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <wchar.h>

#if !defined(KEEP_GNUC)
#undef __GNUC__
#endif
