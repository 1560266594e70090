/* A stand-in for libnvidia-ml.so.1, compiled against NVIDIA's nvml.h.
 *
 * NVML_SCENARIO names a file of key=value lines, read again whenever it is replaced. A key that is not
 * there is NOT_SUPPORTED. A value is text, a number, "START +PER_SECOND" for a counter,
 * "LOWEST ~SPAN" for a sensor that changes five times a second, or "!CODE".
 * "field161" answers for every scope, unless there is a "field161/2".
 * A key that ends in "fault" is hang, hang-all (holding the library's lock), crash, lost or "!CODE".
 * "tally" names a file that gains a "c" for each call and an "f" for each field.
 * -DOLD_DRIVER leaves out the functions that a 470 driver lacks.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <limits.h>
#include <nvml.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define GPUS 16
#define MIGS 7
#define TRY(call) do { nvmlReturn_t result_ = (call); if (result_) return result_; } while (0)

struct nvmlDevice_st { int gpu, mig, lost; char key[16]; };
struct nvmlEventSet_st { nvmlDevice_t device; int next; };
struct nvmlGpmSample_st { nvmlDevice_t device; int instance; double at; };

static struct nvmlDevice_st devices[GPUS][MIGS + 1];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct hsearch_data table;
static struct stat loaded;
static const char *driver_at_init, *tally_path;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

/* Old values are never freed, since another thread may still look at them. */
static void refresh(void) {
    struct stat status;
    const char *path = getenv("NVML_SCENARIO");
    if (stat(path, &status) || (status.st_ino == loaded.st_ino && !memcmp(&status.st_mtim, &loaded.st_mtim, sizeof status.st_mtim))) return;
    FILE *file = fopen(path, "r");
    char line[512];
    hdestroy_r(&table);
    hcreate_r(4096, &table);
    while (fgets(line, sizeof line, file)) {
        char *value, *key = strndup(line, strcspn(line, "\n"));
        ENTRY *entry;
        if ((value = strchr(key, '='))) *value++ = 0, hsearch_r((ENTRY){key, value}, ENTER, &entry, &table);
    }
    fclose(file);
    loaded = status;
}

static const char *find(const char *format, ...) {
    char key[96];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(key, sizeof key, format, arguments);
    va_end(arguments);
    ENTRY *entry;
    pthread_mutex_lock(&lock);
    if (!hsearch_r((ENTRY){key, NULL}, FIND, &entry, &table)) entry = NULL;
    const char *value = entry ? entry->data : NULL;
    pthread_mutex_unlock(&lock);
    return value;
}

static nvmlReturn_t suffer(const char *fault) {
    if (!fault) return NVML_SUCCESS;
    if (!strcmp(fault, "crash")) raise(SIGSEGV);
    if (!strcmp(fault, "hang-all")) pthread_mutex_lock(&lock);
    while (!strncmp(fault, "hang", 4)) pause();
    return fault[0] == '!' ? atoi(fault + 1) : NVML_ERROR_GPU_IS_LOST;
}

static void tally(char mark, int times) {
    FILE *file = tally_path ? fopen(tally_path, "a") : NULL;
    while (file && times--) fputc(mark, file);
    if (file) fclose(file);
}

static nvmlReturn_t enter(nvmlDevice_t d) {
    pthread_mutex_lock(&lock);
    refresh();
    pthread_mutex_unlock(&lock);
    tally('c', 1);
    if (!driver_at_init) return NVML_ERROR_UNINITIALIZED;
    if (strcmp(driver_at_init, find("driver"))) return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
    if (!d) return NVML_SUCCESS;
    nvmlReturn_t result = suffer(find("gpu%d.fault", d->gpu));
    /* Only a new process sees a lost GPU again. */
    d->lost |= result == NVML_ERROR_GPU_IS_LOST;
    return d->lost ? NVML_ERROR_GPU_IS_LOST : result;
}

static nvmlReturn_t lookup(nvmlDevice_t d, const char *name, const char **value) {
    const char *log = find("log");
    *value = find("%s.%s", d->key, name);
    if (log && !*value) {
        FILE *file = fopen(log, "a");
        fprintf(file, "%s.%s\n", d->key, name);
        fclose(file);
    }
    return !*value ? NVML_ERROR_NOT_SUPPORTED : **value == '!' ? atoi(*value + 1) : NVML_SUCCESS;
}

static nvmlReturn_t number(nvmlDevice_t d, const char *name, double *out) {
    const char *value;
    char *rest;
    TRY(lookup(d, name, &value));
    *out = strtod(value, &rest);
    if (!strncmp(rest, " ~", 2)) *out += atof(rest + 2) * ((long)(5 * now()) % 7) / 6;
    else if (*rest) *out += strtod(rest, NULL) * (now() - atof(find("epoch")));
    return NVML_SUCCESS;
}

static nvmlReturn_t text(nvmlDevice_t d, const char *name, char *out, unsigned size) {
    const char *value;
    TRY(enter(d));
    TRY(lookup(d, name, &value));
    return snprintf(out, size, "%s", value) < (int)size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static const char *numbered(const char *stem, unsigned n) {
    static __thread char name[48];
    snprintf(name, sizeof name, "%s%u", stem, n);
    return name;
}

#define GET(name, out) do { double value_; TRY(number(d, name, &value_)); out = value_; } while (0)
#define ANSWER(name, out) { TRY(enter(d)); GET(name, out); return NVML_SUCCESS; }
#define NUMBER(function, type, name) nvmlReturn_t nvmlDevice##function(nvmlDevice_t d, type *out) ANSWER(name, *out)
#define TEXT(function, name) nvmlReturn_t nvmlDevice##function(nvmlDevice_t d, char *out, unsigned size) { return text(d, name, out, size); }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    enter(NULL);
    TRY(suffer(find("fault")));
    sleep(atoi(find("starting_seconds") ?: "0"));
    driver_at_init = find("driver"), tally_path = find("tally");
    for (int gpu = 0; gpu < GPUS; gpu++)
        for (int mig = 0; mig <= MIGS; mig++) {
            nvmlDevice_t d = &devices[gpu][mig];
            d->gpu = gpu, d->mig = mig;
            snprintf(d->key, sizeof d->key, mig ? "gpu%d.mig%d" : "gpu%d", gpu, mig - 1);
        }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) {
    TRY(enter(NULL));
    snprintf(out, size, "%s", driver_at_init);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, unsigned size) {
    TRY(enter(NULL));
    snprintf(out, size, "13.%s", find("library") ?: driver_at_init);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    TRY(enter(NULL));
    for (*count = 0; find("gpu%u.bus", *count);) ++*count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    return find("gpu%u.bus", index) ? enter(*out = devices[index]) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *out) {
    const char *bus;
    TRY(enter(NULL));
    for (int gpu = 0; (bus = find("gpu%d.bus", gpu)); gpu++)
        if (!strcasecmp(bus, address)) return enter(*out = devices[gpu]);
    return NVML_ERROR_NOT_FOUND;
}

TEXT(GetName, "name") TEXT(GetUUID, "uuid") TEXT(GetSerial, "serial") TEXT(GetVbiosVersion, "vbios")
NUMBER(GetMinorNumber, unsigned, "minor")
NUMBER(GetArchitecture, nvmlDeviceArchitecture_t, "architecture")
NUMBER(GetPowerUsage, unsigned, "power")
NUMBER(GetEnforcedPowerLimit, unsigned, "power_limit")
NUMBER(GetPowerManagementLimit, unsigned, "power_limit")
NUMBER(GetCurrPcieLinkWidth, unsigned, "width")
NUMBER(GetMaxPcieLinkWidth, unsigned, "max_width")
NUMBER(GetCurrPcieLinkGeneration, unsigned, "generation")
NUMBER(GetMaxPcieLinkGeneration, unsigned, "max_generation")
NUMBER(GetNumFans, unsigned, "fans")
NUMBER(GetFanSpeed, unsigned, "fan0")
NUMBER(GetCurrentClocksThrottleReasons, unsigned long long, "reasons")
NUMBER(GetGpuInstanceId, unsigned, "instance")
NUMBER(GetVirtualizationMode, nvmlGpuVirtualizationMode_t, "virtualization")
NUMBER(GetPowerManagementDefaultLimit, unsigned, "default_limit")
NUMBER(GetMemoryBusWidth, unsigned, "bus_width")
NUMBER(GetNumGpuCores, unsigned, "cores")
NUMBER(GetBrand, nvmlBrandType_t, "brand")
TEXT(GetInforomImageVersion, "inforom_image")
nvmlReturn_t nvmlDeviceGetInforomVersion(nvmlDevice_t d, nvmlInforomObject_t which, char *out, unsigned size) { return text(d, numbered("inforom", which), out, size); }
nvmlReturn_t nvmlDeviceGetPowerManagementLimitConstraints(nvmlDevice_t d, unsigned *least, unsigned *most) { *least = 1000; ANSWER("highest_limit", *most) }
nvmlReturn_t nvmlDeviceGetGridLicensableFeatures_v4(nvmlDevice_t d, nvmlGridLicensableFeatures_t *out) {
    *out = (nvmlGridLicensableFeatures_t){.isGridLicenseSupported = !!find("%s.licensed", d->key), .licensableFeaturesCount = 2};
    out->gridLicensableFeatures[1].featureCode = NVML_GRID_LICENSE_FEATURE_CODE_VGPU;
    if (out->isGridLicenseSupported) GET("licensed", out->gridLicensableFeatures[1].featureState);
    return enter(d);
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *out) { return text(d, "bus", out->busId, sizeof out->busId); }
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t d, nvmlClockType_t clock, unsigned *out) ANSWER(numbered("max_clock", clock), *out)
nvmlReturn_t nvmlDeviceGetMaxCustomerBoostClock(nvmlDevice_t d, nvmlClockType_t clock, unsigned *out) ANSWER(numbered("boost", clock), *out)
nvmlReturn_t nvmlDeviceGetTemperatureThreshold(nvmlDevice_t d, nvmlTemperatureThresholds_t which, unsigned *out) ANSWER(numbered("threshold", which), *out)
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t d, unsigned link, nvmlEnableState_t *out) ANSWER(numbered("link", link), *out)
nvmlReturn_t nvmlDeviceGetFanSpeed_v2(nvmlDevice_t d, unsigned fan, unsigned *out) ANSWER(numbered("fan", fan), *out)
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t d, nvmlClockType_t clock, unsigned *out) ANSWER(numbered("clock", clock), *out)
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t d, nvmlTemperatureSensors_t sensor, unsigned *out) ANSWER("temperature", *out)
nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t d, unsigned *out, unsigned *period) ANSWER("encoder", *out)
nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t d, unsigned *out, unsigned *period) ANSWER("decoder", *out)
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned *out, unsigned *pending) ANSWER("mig", *out = *pending)
/* The real one sleeps for 20 ms. */
nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t d, nvmlPcieUtilCounter_t counter, unsigned *out) ANSWER("sleeping_call", *out)
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t d, unsigned *out) { *out = d->gpu; return enter(d); }
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t d, unsigned *out) { *out = d->mig > 0; return enter(d); }
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t d, unsigned *out) { *out = find("%s.mig", d->key) ? MIGS : 0; return enter(d); }

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned index, nvmlDevice_t *out) {
    TRY(enter(d));
    *out = &devices[d->gpu][index + 1];
    return find("%s.uuid", (*out)->key) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t d, nvmlDeviceAttributes_t *out) {
    TRY(enter(d));
    GET("sms", out->multiprocessorCount);
    GET("total", out->memorySizeMB);
    out->memorySizeMB >>= 20;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t d, nvmlUtilization_t *out) {
    TRY(enter(d));
    GET("utilization", out->gpu);
    GET("memory_utilization", out->memory);
    return NVML_SUCCESS;
}

static nvmlReturn_t memory(nvmlDevice_t d, nvmlMemory_v2_t *out) {
    TRY(enter(d));
    GET("total", out->total);
    GET("used", out->used);
    GET("reserved", out->reserved);
    out->free = out->total - out->used - out->reserved;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t d, nvmlMemory_t *out) {
    nvmlMemory_v2_t both;
    TRY(memory(d, &both));
    *out = (nvmlMemory_t){.total = both.total, .free = both.free, .used = both.used + both.reserved};
    return NVML_SUCCESS;
}

static nvmlReturn_t scoped_field(nvmlDevice_t d, unsigned field, unsigned scope, double *out) {
    char scoped[32];
    snprintf(scoped, sizeof scoped, "field%u/%u", field, scope);
    return number(d, find("%s.%s", d->key, scoped) ? scoped : numbered("field", field), out);
}

static nvmlReturn_t of_all_links(nvmlDevice_t d, unsigned field, double *sum) {
    double links, one;
    TRY(number(d, "field91", &links));
    for (*sum = 0; links--; *sum += one) TRY(scoped_field(d, field, links, &one));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t d, int count, nvmlFieldValue_t *fields) {
    TRY(enter(d));
    tally('f', count);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        double value = 0;
        int summed = field->scopeId == UINT_MAX && !find("%s.field%u/%u", d->key, field->fieldId, UINT_MAX);
        field->nvmlReturn = summed ? of_all_links(d, field->fieldId, &value) : scoped_field(d, field->fieldId, field->scopeId, &value);
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->value.ullVal = value;
        /* An H200 has the PCIe counters in 32 bits. The stand-in has one of each width. */
        if (field->fieldId == NVML_FI_DEV_MEMORY_TEMP || field->fieldId == NVML_FI_DEV_NVLINK_LINK_COUNT ||
            (field->fieldId == NVML_FI_DEV_PCIE_COUNT_TX_BYTES && !find("%s.wide_tx", d->key))) {
            field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
            field->value.ullVal |= 0xdeadull << 32;
        }
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t d, nvmlGpuFabricInfo_t *out) {
    TRY(enter(d));
    GET("fabric_state", out->state);
    GET("fabric_status", out->status);
    return NVML_SUCCESS;
}

/* A process is "PID BYTES PERCENT". */
static int process(nvmlDevice_t d, unsigned index, unsigned *pid, unsigned long long *bytes, unsigned *percent) {
    const char *line = find("%s.process%u", d->key, index);
    return line && sscanf(line, "%u %llu %u", pid, bytes, percent) == 3;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t d, unsigned *count, nvmlProcessInfo_t *out) {
    unsigned room = *count, pid, percent;
    unsigned long long bytes;
    TRY(enter(d));
    for (*count = 0; process(d, *count, &pid, &bytes, &percent); ++*count)
        if (*count < room) out[*count] = (nvmlProcessInfo_t){.pid = pid, .usedGpuMemory = bytes};
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t d, unsigned *count, nvmlProcessInfo_t *out) {
    *count = 0;
    return enter(d);
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t d, nvmlProcessUtilizationSample_t *out, unsigned *count, unsigned long long since) {
    unsigned room = *count, pid, percent;
    unsigned long long bytes;
    TRY(enter(d));
    if (d->mig) return NVML_ERROR_NOT_SUPPORTED;
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    unsigned long long stamp = wall.tv_sec * 1000000ull + wall.tv_nsec / 1000;
    if (stamp <= since) return NVML_ERROR_NOT_FOUND;
    for (*count = 0; process(d, *count, &pid, &bytes, &percent); ++*count)
        if (*count < room) out[*count] = (nvmlProcessUtilizationSample_t){.pid = pid, .smUtil = percent, .timeStamp = stamp};
    return !*count ? NVML_ERROR_NOT_FOUND : *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) { *out = calloc(1, sizeof **out); return NVML_SUCCESS; }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { free(set); return NVML_SUCCESS; }

/* Only the events after a registration reach it. */
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t d, unsigned long long types, nvmlEventSet_t set) {
    TRY(enter(d));
    if (!(types & nvmlEventTypeXidCriticalError)) return NVML_ERROR_NOT_SUPPORTED;
    for (set->device = d; find("%s.xid%d", d->key, set->next);) set->next++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned milliseconds) {
    TRY(enter(NULL));
    const char *xid = find("%s.xid%d", set->device->key, set->next);
    if (!xid) return milliseconds ? NVML_ERROR_INVALID_ARGUMENT : NVML_ERROR_TIMEOUT;
    set->next++;
    *out = (nvmlEventData_t){.device = set->device, .eventType = nvmlEventTypeXidCriticalError, .eventData = atoi(xid)};
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetUnrepairableMemoryFlag_v1(nvmlDevice_t d, nvmlUnrepairableMemoryStatus_v1_t *out) ANSWER("unrepairable", out->bUnrepairableMemory)
nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t d, nvmlEccSramErrorStatus_t *out) {
    if (out->version != nvmlEccSramErrorStatus_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    ANSWER("sram_exceeded", out->bThresholdExceeded)
}
NUMBER(GetCurrentClocksEventReasons, unsigned long long, "reasons")
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t d, nvmlTemperature_t *out) ANSWER("temperature", out->temperature)
nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t d, nvmlGpmSupport_t *out) ANSWER("gpm", out->isSupportedDevice)
nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *out) { *out = calloc(1, sizeof **out); return NVML_SUCCESS; }
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { free(sample); return NVML_SUCCESS; }
nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t d, nvmlGpmSample_t sample) { return nvmlGpmMigSampleGet(d, -1, sample); }

nvmlReturn_t nvmlDeviceGetMarginTemperature(nvmlDevice_t d, nvmlMarginTemperature_t *out) ANSWER("margin", out->marginTemperature)

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t d, nvmlGpuFabricInfoV_t *any) {
    nvmlGpuFabricInfo_v2_t *out = (nvmlGpuFabricInfo_v2_t *)any;
    TRY(enter(d));
    if (out->version != nvmlGpuFabricInfo_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    GET("fabric_health", out->healthMask);
    GET("fabric_state", out->state);
    GET("fabric_status", out->status);
    memcpy(out->clusterUuid, "SECRET-CLUSTER-1", sizeof out->clusterUuid);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *out) {
    return out->version == nvmlMemory_v2 ? memory(d, out) : NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t d, unsigned instance, nvmlGpmSample_t sample) {
    *sample = (struct nvmlGpmSample_st){d, instance, now()};
    return enter(d);
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    nvmlGpmSample_t later = request->sample2;
    if (request->version != NVML_GPM_METRICS_GET_VERSION || later->at - request->sample1->at <= 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
        const char *value = later->instance < 0 ? find("%s.gpm%u", later->device->key, metric->metricId)
                                                : find("%s.gi%d.gpm%u", later->device->key, later->instance, metric->metricId);
        metric->nvmlReturn = value ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        metric->value = value ? atof(value) : 0;
    }
    return NVML_SUCCESS;
}
#endif
