/* A stand-in for the CUDA and HIP drivers, with FAKE_GPUS devices. Built with -DAPI=cu or -DAPI=hip. */
#include <stdio.h>
#include <stdlib.h>

#define JOIN(a, b) a##b
#define NAMED(a, b) JOIN(a, b)

static int ready;
static int count(void) { return getenv("FAKE_GPUS") ? atoi(getenv("FAKE_GPUS")) : 2; }

int NAMED(API, Init)(unsigned flags) { return (ready = !flags && count()) ? 0 : 100; }
int NAMED(API, DriverGetVersion)(int *version) { *version = 12060; return 0; }
int NAMED(API, COUNT)(int *found) { *found = count(); return ready ? 0 : 3; }
int NAMED(API, DeviceGet)(int *device, int index) { *device = index + 40; return index < count() ? 0 : 101; }
int NAMED(API, DeviceGetName)(char *name, int size, int device) {
    snprintf(name, size, "Double");
    return device >= 40 ? 0 : 101;
}
