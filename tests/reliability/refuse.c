/* Preloaded to play a kernel or file system that refuses something. REFUSE is "ring ERRNO", "more rings", "flag"
 * or "use". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

typedef long (*call)(long, long, long, long, long, long, long);

static int refuses(const char *what) { return !strncmp(getenv("REFUSE"), what, strlen(what)); }
static long next(const char *name, long a, long b, long c, long d, long e, long f, long g) {
    return ((call)dlsym(RTLD_NEXT, name))(a, b, c, d, e, f, g);
}

#define WRAP(name, refused, error)                                                        \
    long wrap_##name(long, long, long, long, long, long, long) __asm__(#name);            \
    long wrap_##name(long a, long b, long c, long d, long e, long f, long g) {            \
        return (refused) ? (errno = (error), -1) : next(#name, a, b, c, d, e, f, g);      \
    }
#define IS_DIRECT_USE (refuses("use") && next("fcntl", a, F_GETFL, 0, 0, 0, 0, 0) & O_DIRECT)

static int rings;

WRAP(syscall, a == __NR_io_uring_setup && (refuses("ring") || (refuses("more") && ++rings > 2)),
     refuses("more") ? ENOMEM : atoi(getenv("REFUSE") + 5))
WRAP(fcntl64, refuses("flag") && (int)b == F_SETFL && c & O_DIRECT, EINVAL)
WRAP(pread64, IS_DIRECT_USE, EINVAL)
WRAP(pwrite64, IS_DIRECT_USE, EINVAL)
WRAP(preadv64v2, IS_DIRECT_USE, EINVAL)
