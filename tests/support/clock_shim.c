/* Steps the wall clock by the number of seconds in the file that CLOCK_OFFSET names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long offset(void) {
    char text[32] = "";
    int fd = open(getenv("CLOCK_OFFSET"), O_RDONLY);
    long seconds = fd >= 0 && read(fd, text, 31) > 0 ? atol(text) : 0;
    if (fd >= 0) close(fd);
    return seconds;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec += offset();
    return result;
}

/* Python 3.10 and conda's builds time a lock by the wall clock. This makes every other build do the same. */
int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until) {
    struct timespec moved = {until->tv_sec + (offset() > 0 ? offset() : 0), until->tv_nsec};
    return ((typeof(sem_clockwait) *)dlsym(RTLD_NEXT, "sem_clockwait"))(semaphore, clock, &moved);
}
