/* Kills the process at the KILL_AT_WRITE-th step of SQLite's writing, with half of that step's bytes written. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_due(void) {
    static int steps;
    return ++steps == atoi(getenv("KILL_AT_WRITE"));
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
    int due = is_due();
    ssize_t written = syscall(SYS_pwrite64, file, data, due ? size / 2 : size, at);
    if (due) kill(getpid(), SIGKILL);
    return written;
}

int fdatasync(int file) {
    if (is_due()) kill(getpid(), SIGKILL);
    return syscall(SYS_fdatasync, file);
}
