/* A stand-in for NVML, with the signatures of nvml.h. Its GPU draws 100 W, and its counter moves every 100 ms.
 * With FAKE_NO_COUNTER it is a GPU from before Volta, which gives only its power.
 */
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    *device = (void *)uuid;
    return strcmp(uuid, "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0") ? NOT_FOUND : 0;
}
int nvmlDeviceGetTotalEnergyConsumption(void *device, unsigned long long *energy_mj) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *energy_mj = (now.tv_sec * 10ULL + now.tv_nsec / 100000000) * 10000;
    return getenv("FAKE_NO_COUNTER") ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetPowerUsage(void *device, unsigned *power_mw) { *power_mw = 100000; return 0; }
int nvmlDeviceGetTemperature(void *device, int sensor, unsigned *celsius) {
    *celsius = 71;
    return sensor ? INVALID_ARGUMENT : 0;
}
