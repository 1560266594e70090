// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * Makes QEMU's e1000e, a PCIe function with AER, look like a Radeon: its ids, DRM nodes, fdinfo, and a few
 * sysfs files that a test can write. The bus, AER, hot-plug, DRM and cgroups are the kernel's own.
 */
#include <drm/drm_drv.h>
#include <drm/drm_file.h>
#include <linux/aer.h>
#include <linux/hwmon.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/seq_file.h>

struct card {
	struct drm_device drm;
	u64 gpu_busy_percent, mem_info_vram_used, mem_info_vram_total, serial_number, temp1_input, power1_average;
};

#define NUMBER(name) \
	static ssize_t name##_show(struct device *dev, struct device_attribute *attr, char *text) \
	{ return sysfs_emit(text, "%llu\n", ((struct card *)dev_get_drvdata(dev))->name); } \
	static ssize_t name##_store(struct device *dev, struct device_attribute *attr, const char *text, size_t size) \
	{ return kstrtou64(text, 10, &((struct card *)dev_get_drvdata(dev))->name) ?: size; } \
	static DEVICE_ATTR_RW(name)

NUMBER(gpu_busy_percent);
NUMBER(mem_info_vram_used);
NUMBER(mem_info_vram_total);
NUMBER(serial_number);
NUMBER(temp1_input);
NUMBER(power1_average);

/* What is written here is logged as the driver's own line. Lines written to /dev/kmsg are marked as a program's. */
static ssize_t log_store(struct device *dev, struct device_attribute *attr, const char *text, size_t size)
{
	dev_err(dev, "amdgpu: %s", text);
	return size;
}
static DEVICE_ATTR_WO(log);

static struct attribute *card_attrs[] = {
	&dev_attr_gpu_busy_percent.attr, &dev_attr_mem_info_vram_used.attr, &dev_attr_mem_info_vram_total.attr,
	&dev_attr_serial_number.attr, &dev_attr_log.attr, NULL,
};
ATTRIBUTE_GROUPS(card);
static struct attribute *sensor_attrs[] = {&dev_attr_temp1_input.attr, &dev_attr_power1_average.attr, NULL};
ATTRIBUTE_GROUPS(sensor);

static void show_fdinfo(struct seq_file *text, struct file *file)
{
	struct drm_file *client = file->private_data;

	seq_printf(text, "drm-driver:\tamdgpu\ndrm-pdev:\t%s\ndrm-client-id:\t%d\ndrm-memory-vram:\t4096 KiB\n",
		   dev_name(client->minor->dev->dev), pid_nr(client->pid));
}

static const struct file_operations operations = {
	.owner = THIS_MODULE, .open = drm_open, .release = drm_release, .show_fdinfo = show_fdinfo,
};
static const struct drm_driver drm_driver = {
	.driver_features = DRIVER_RENDER, .fops = &operations, .name = "amdgpu", .desc = "stand-in", .date = "0",
};

static int probe(struct pci_dev *function, const struct pci_device_id *id)
{
	struct card *card = devm_drm_dev_alloc(&function->dev, &drm_driver, struct card, drm);

	if (IS_ERR(card) || pcim_enable_device(function))
		return -ENODEV;
	function->vendor = 0x1002;
	function->device = 0x73bf;
	function->class = 0x030000;
	card->mem_info_vram_total = 16ULL << 30;
	card->serial_number = 7000 + function->bus->number;
	card->temp1_input = 50000;
	card->power1_average = 100000000;
	pci_set_drvdata(function, card);
	devm_hwmon_device_register_with_groups(&function->dev, "amdgpu", card, sensor_groups);
	return drm_dev_register(&card->drm, 0);
}

static void remove(struct pci_dev *function)
{
	drm_dev_unplug(pci_get_drvdata(function));
}

static pci_ers_result_t error_detected(struct pci_dev *function, pci_channel_state_t state)
{
	return PCI_ERS_RESULT_CAN_RECOVER;
}

static const struct pci_error_handlers handlers = {.error_detected = error_detected};
static const struct pci_device_id ids[] = {{PCI_DEVICE(0x8086, 0x10d3)}, {PCI_DEVICE(0x1002, 0x73bf)}, {}};
MODULE_DEVICE_TABLE(pci, ids);

static struct pci_driver radeon = {
	.name = "amdgpu", .id_table = ids, .probe = probe, .remove = remove, .dev_groups = card_groups,
	.err_handler = &handlers,
};
module_pci_driver(radeon);
MODULE_LICENSE("GPL");
