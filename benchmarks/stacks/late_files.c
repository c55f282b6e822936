/* Stands in for a shared file system: a file that another node has made is not there for LATE_SECONDS.
   Loaded with LD_PRELOAD. Who made a file, and when, is kept in NOTES under its inode's number. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static char node[64] = "login";

__attribute__((constructor)) static void learn_node(void) {
    const char *name = getenv("SLURMD_NODENAME") ?: getenv("TRAIN_ACCEPTANCE_NODE");
    if (name) snprintf(node, sizeof node, "%s", name);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int is_shared(const char *path) { return path && strstr(path, "/runs/") && !strstr(path, "/home/"); }

static FILE *note_of(const char *path, const char *mode) {
    struct stat status;
    char name[4096];
    if (!is_shared(path) || syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0)) return NULL;
    if (!S_ISREG(status.st_mode)) return NULL;
    snprintf(name, sizeof name, "%s/%lu", NOTES, (unsigned long)status.st_ino);
    return fopen(name, mode);
}

static int is_hidden(const char *path) {
    char maker[64];
    double made;
    FILE *note = note_of(path, "r");
    if (!note) return 0;
    int hidden = fscanf(note, "%63s %lf", maker, &made) == 2 && strcmp(maker, node) && now() < made + LATE_SECONDS;
    fclose(note);
    errno = ENOENT;
    return hidden;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (!(flags & O_CREAT) && is_hidden(path)) return -1;
    int is_new = (flags & O_CREAT) && is_shared(path) && access(path, F_OK);
    int descriptor = syscall(SYS_openat, AT_FDCWD, path, flags | O_LARGEFILE, mode);
    FILE *note = is_new && descriptor >= 0 ? note_of(path, "w") : NULL;
    if (note) {
        fprintf(note, "%s %f\n", node, now());
        fclose(note);
    }
    return descriptor;
}

int stat64(const char *path, struct stat64 *status) {
    return is_hidden(path) ? -1 : syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
}

int lstat64(const char *path, struct stat64 *status) {
    return is_hidden(path) ? -1 : syscall(SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

int faccessat(int folder, const char *path, int mode, int _flags) {
    return is_hidden(path) ? -1 : syscall(SYS_faccessat, folder, path, mode);
}
