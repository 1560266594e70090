/* Preloaded in place of the amdgpu driver. A render node is a plain file that holds `struct card`. */
#define _GNU_SOURCE
#include <amdgpu_drm.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <xf86drm.h>

struct card {
    uint32_t family, engines, graphics, error, period_ns;
    uint16_t duty[6][32]; /* thousandths of each period for which a bit is set */
};

static const uint32_t STATUS_REGISTERS[6] = {0x2002, 0x2004, 0x2005, 0x2006, 0x200e, 0x200f};

static int fail(int error) {
    errno = error;
    return -1;
}

static int read_registers(const struct card *card, const struct drm_amdgpu_info *info, uint32_t *out) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t phase = (now.tv_sec * 1000000000ull + now.tv_nsec) % card->period_ns * 1000 / card->period_ns;
    for (uint32_t i = 0; i < info->read_mmr_reg.count; i++) {
        uint32_t offset = info->read_mmr_reg.dword_offset + i, which = 0;
        out[i] = 0;
        /* libdrm reads the tiling configuration as it starts. */
        if (offset >= 0x2600 && offset < 0x2700) continue;
        while (which < 6 && STATUS_REGISTERS[which] != offset) which++;
        if (which == 6) return fail(EFAULT);
        if (info->read_mmr_reg.instance != 0xffffffff) return fail(EINVAL);
        for (int bit = 0; bit < 32; bit++) out[i] |= (uint32_t)(phase < card->duty[which][bit]) << bit;
        /* An engine that the card does not have reads as rubbish. */
        if (which >= 2 + card->engines) out[i] = 0xffffffff;
    }
    return 0;
}

static int answer(const struct card *card, const struct drm_amdgpu_info *info) {
    union {
        struct drm_amdgpu_info_device device;
        struct drm_amdgpu_info_hw_ip ip;
        uint32_t words[128];
    } out;
    memset(&out, 0, sizeof out);
    if (info->query == AMDGPU_INFO_READ_MMR_REG) {
        if (info->read_mmr_reg.count > 128) return fail(EINVAL);
        if (read_registers(card, info, out.words)) return -1;
    } else if (info->query == AMDGPU_INFO_DEV_INFO) {
        out.device.family = card->family;
        out.device.num_shader_engines = card->engines;
    } else if (info->query == AMDGPU_INFO_HW_IP_INFO) {
        out.ip.available_rings = info->query_hw_ip.type == AMDGPU_HW_IP_GFX ? card->graphics : 1;
    } else if (info->query == AMDGPU_INFO_ACCEL_WORKING) {
        out.words[0] = 1;
    } else {
        return fail(EINVAL);
    }
    memcpy((void *)info->return_pointer, &out, info->return_size < sizeof out ? info->return_size : sizeof out);
    return 0;
}

static void give(char *buffer, __kernel_size_t *length, const char *text) {
    if (buffer) memcpy(buffer, text, *length < strlen(text) ? *length : strlen(text));
    *length = strlen(text);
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
    if (request == DRM_IOCTL_AMDGPU_INFO) return answer(&card, argument);
    if (request == DRM_IOCTL_VERSION) {
        struct drm_version *version = argument;
        version->version_major = 3, version->version_minor = 57;
        give(version->name, &version->name_len, "amdgpu");
        give(version->date, &version->date_len, "0");
        give(version->desc, &version->desc_len, "shim");
        return 0;
    }
    return request == DRM_IOCTL_GET_CLIENT ? 0 : fail(EINVAL);
}

/* radeontop picks its bits by PCI id, which libdrm would look up in the real sysfs. This is a Vega 10. */
int drmGetDevice2(int fd, uint32_t flags, drmDevicePtr *out) {
    static drmPciBusInfo bus;
    static drmPciDeviceInfo ids = {.vendor_id = 0x1002, .device_id = 0x687f};
    *out = malloc(sizeof **out);
    **out = (drmDevice){.bustype = DRM_BUS_PCI, .businfo.pci = &bus, .deviceinfo.pci = &ids};
    return 0;
}

int drmGetDevice(int fd, drmDevicePtr *out) { return drmGetDevice2(fd, 0, out); }
