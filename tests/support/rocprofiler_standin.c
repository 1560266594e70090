/* Stands in for librocprofiler-sdk.so and for hsa_init, with the real library's order of calls and its refusals.
 *
 * The file that ROCPROFILER_SCENARIO names is read at each sample, and has lines of
 *   agent TARGET LOCATION UNITS       counter NAME BLOCK INSTANCES PER_SECOND EXPRESSION       fault WORD
 * with "-" for no block or no expression. -DROCM6 gives the names of ROCm 6.4.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef ROCM6
#define rocprofiler_create_counter_config rocprofiler_create_profile_config
#define rocprofiler_destroy_counter_config rocprofiler_destroy_profile_config
#endif
enum { OK, ERROR, NOT_STARTED = 11, LOCKED = 16, INVALID = 19, NO_HSA = 22, NO_ROOM = 29, NO_SET = 30, TOO_MANY = 38 };
typedef struct { uint64_t handle; } id;
typedef struct {
    uint64_t size;
    id id;
    uint32_t type, cpu_cores, simds, banks, caches, links, core_base, simd_base, waves, lds, gds, gws, wave_size, dies;
    uint32_t units, arrays, shader_banks, arrays_per_engine, units_per_array, simds_per_unit, scratch, target;
    uint16_t vendor, device;
    uint32_t location, domain, rest[40];
} agent;
typedef struct { id id; const char *name, *description, *block, *expression; uint8_t constant : 1, derived : 1; } info;
typedef struct { uint64_t id; double value; uint64_t dispatch, user; id agent; } record;
typedef struct { size_t size; int (*initialize)(void *, void *); void *finalize, *data; } tool;
typedef void (*chooser)(id, id, int (*)(id, id), void *);

static agent agents[17] = {{.id = {100}, .type = 1}};
static struct { char name[64], block[16], expression[200]; int instances; double rate; } counters[128];
static struct { size_t count; uint64_t members[128]; } sets[4096];
static struct { id agent; chooser choose; uint64_t set; double since; } contexts[17];
static int agent_count, counter_count, set_count, context_count, initializing, hsa;
static char fault[16];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void load(void) {
    FILE *file = fopen(getenv("ROCPROFILER_SCENARIO"), "r");
    char line[400];
    agent_count = 1, counter_count = 0, *fault = 0;
    while (fgets(line, sizeof line, file)) {
        agent *a = &agents[agent_count];
        typeof(*counters) *c = &counters[counter_count];
        if (sscanf(line, "agent %u %u %u", &a->target, &a->location, &a->units) == 3)
            a->type = 2, a->simds = 4 * a->units, a->id.handle = 100 + agent_count++;
        counter_count += sscanf(line, "counter %s %s %d %lf %s", c->name, c->block, &c->instances, &c->rate, c->expression) == 5;
        sscanf(line, "fault %s", fault);
    }
    fclose(file);
}

int hsa_init(void) { return hsa = strcmp(fault, "no-kfd"), hsa ? 0 : 0x1008; }
const char *rocprofiler_get_status_string(int status) { return status == ERROR ? "General error" : NULL; }

int rocprofiler_force_configure(tool *(*configure)(uint32_t, const char *, uint32_t, void *)) {
    uint64_t client[3] = {0};
    load();
    tool *result = configure(10000, "1.0.0", 0, client);
    if (hsa || result->size != sizeof *result) return LOCKED;
    initializing = 1;
    result->initialize(NULL, result->data);
    return initializing = 0;
}

int rocprofiler_query_available_agents(int version, int (*take)(int, agent **, size_t, void *), size_t size, void *data) {
    agent *pointers[17];
    for (int n = 0; n < agent_count; n++) pointers[n] = &agents[n];
    return version != 1 || size > sizeof(agent) ? INVALID : take(version, pointers, agent_count, data);
}

int rocprofiler_create_context(id *context) { return initializing ? (context->handle = ++context_count, OK) : LOCKED; }

int rocprofiler_configure_device_counting_service(id context, id buffer, id gpu, chooser choose, void *data) {
    if (!initializing || buffer.handle || gpu.handle == 100) return LOCKED;
    /* From ROCm 7.2.1 the lock is taken here only on request. The partitions of a GPU share it. */
    const char *refusal = !strcmp(fault, "taken") ? "Device or resource busy"
                          : agents[gpu.handle - 100].location & 7 ? "Operation already in progress" : NULL;
    if (refusal && getenv("ROCPROFILER_DEVICE_LOCK_AT_START"))
        fprintf(stderr, "W ioctl.cpp:68] Failed to lock device %lu (%s). PMC Counters may be inaccurate.\n", gpu.handle, refusal);
    contexts[context.handle].agent = gpu, contexts[context.handle].choose = choose;
    return OK;
}

int rocprofiler_iterate_agent_supported_counters(id gpu, int (*take)(id, id *, size_t, void *), void *data) {
    id ids[128];
    for (int n = 0; n < counter_count; n++) ids[n].handle = n;
    return take(gpu, ids, counter_count, data);
}

int rocprofiler_query_counter_info(id counter, int version, info *out) {
    typeof(*counters) *c = &counters[counter.handle];
    int derived = *c->block == '-';
    *out = (info){counter, c->name, "", derived ? "" : c->block, derived ? c->expression : "", 0, derived};
    return version == 1 ? OK : INVALID;
}

/* The slots are those of aqlprofile's gfx9_block_info.h. */
int rocprofiler_create_counter_config(id gpu, id *wanted, size_t count, id *made) {
    if (made->handle) return INVALID;
    for (size_t n = 0; n < count; n++) {
        const char *block = counters[wanted[n].handle].block;
        int free = !strcmp(block, "GRBM") ? 2 : !strcmp(block, "SQ") ? 8 : 4;
        for (size_t other = 0; other < count; other++) free -= !strcmp(block, counters[wanted[other].handle].block);
        if (free < 0) return TOO_MANY;
    }
    made->handle = ++set_count;
    sets[set_count].count = count;
    memcpy(sets[set_count].members, wanted, count * sizeof *wanted);
    return OK;
}

int rocprofiler_destroy_counter_config(id set) { return sets[set.handle].count = 0; }
static int choose(id context, id set) { return sets[set.handle].count ? (contexts[context.handle].set = set.handle, OK) : NO_SET; }

int rocprofiler_start_context(id context) {
    typeof(*contexts) *c = &contexts[context.handle];
    if (!hsa) return NO_HSA;
    if (c->since) return ERROR;
    c->set = 0;
    c->choose(context, c->agent, choose, NULL);
    c->since = now();
    return c->set ? OK : NO_SET;
}

int rocprofiler_stop_context(id context) { return contexts[context.handle].since = 0; }

int rocprofiler_sample_device_counting_service(id context, uint64_t user, int flags, record *out, size_t *count) {
    typeof(*contexts) *c = &contexts[context.handle];
    double seconds = now() - c->since;
    size_t room = *count;
    load();
    if (!strcmp(fault, "crash")) raise(SIGSEGV);
    while (!strcmp(fault, "hang")) pause();
    if (!strcmp(fault, "fail-first") && context.handle == 1) return ERROR;
    if (!c->since || flags) return NOT_STARTED;
    *count = 0;
    for (size_t n = 0; n < sets[c->set].count; n++) {
        uint64_t number = sets[c->set].members[n];
        double value = counters[number].rate * (strstr(counters[number].expression, "100*") ? 1 : seconds);
        for (int instance = 0; instance < counters[number].instances; instance++, ++*count)
            if (*count < room) out[*count] = (record){number << 48 | instance, value, 0, user, c->agent};
    }
    return *count > room ? NO_ROOM : OK;
}

int rocprofiler_query_record_counter_id(uint64_t instance, id *counter) { return counter->handle = instance >> 48, OK; }
