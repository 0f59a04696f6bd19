/* bcryptprimitives.dll, which safetensors needs and wine 8 lacks. */
#include <windows.h>

#include <ntsecapi.h>

BOOL WINAPI ProcessPrng(BYTE *to, SIZE_T bytes) { return RtlGenRandom(to, (ULONG)bytes); }
