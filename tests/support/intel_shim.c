/* Preloaded in place of i915 and xe. A render node is a plain file that holds `struct card`. */
#define _GNU_SOURCE
#include <errno.h>
#include <i915_drm.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xe_drm.h>

/* The first region is the system's memory, and each tile has one after it. */
struct card { uint64_t tiles, size, used, error; };

static int fail(int error) {
    errno = error;
    return -1;
}

static int i915(const struct card *card, struct drm_i915_query *query) {
    struct drm_i915_query_item *item = (void *)query->items_ptr;
    struct drm_i915_query_memory_regions *out = (void *)item->data_ptr;
    int length = sizeof *out + (card->tiles + 1) * sizeof *out->regions;
    if (query->flags || query->num_items != 1) return fail(EINVAL);
    if (item->query_id != DRM_I915_QUERY_MEMORY_REGIONS || item->flags || (item->length && item->length < length)) {
        item->length = -EINVAL;
        return 0;
    }
    for (unsigned n = 0; item->length && n <= card->tiles; n++, out->num_regions++) {
        out->regions[n].region.memory_class = n ? I915_MEMORY_CLASS_DEVICE : I915_MEMORY_CLASS_SYSTEM;
        out->regions[n].region.memory_instance = n;
        out->regions[n].probed_size = card->size;
        out->regions[n].unallocated_size = card->size - card->used;
    }
    item->length = length;
    return 0;
}

static int xe(const struct card *card, struct drm_xe_device_query *query) {
    struct drm_xe_query_mem_regions *out = (void *)query->data;
    unsigned size = sizeof *out + (card->tiles + 1) * sizeof *out->mem_regions;
    if (query->extensions || query->query != DRM_XE_DEVICE_QUERY_MEM_REGIONS || (query->size && query->size != size)) return fail(EINVAL);
    for (unsigned n = 0; query->size && n <= card->tiles; n++, out->num_mem_regions++) {
        out->mem_regions[n].mem_class = n ? DRM_XE_MEM_REGION_CLASS_VRAM : DRM_XE_MEM_REGION_CLASS_SYSMEM;
        out->mem_regions[n].instance = n;
        out->mem_regions[n].min_page_size = 65536;
        out->mem_regions[n].total_size = card->size;
        out->mem_regions[n].used = card->used;
    }
    query->size = size;
    return 0;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    struct card card;
    if (_IOC_TYPE(request) != DRM_IOCTL_BASE || pread(fd, &card, sizeof card, 0) != sizeof card)
        return syscall(SYS_ioctl, fd, request, argument);
    if (card.error) return fail(card.error);
    if (request == DRM_IOCTL_I915_QUERY) return i915(&card, argument);
    return request == DRM_IOCTL_XE_DEVICE_QUERY ? xe(&card, argument) : fail(EINVAL);
}
