from exporter.demo import tree


def test_the_host_is_read_under_the_root_and_iowait_never_falls(root, stepper):
    tree.write(
        root / "proc",
        {
            "stat": "cpu  100 0 50 9000 300 0 0 0 0 0",
            "meminfo": "MemTotal: 8 kB\nMemFree: 2 kB\nMemAvailable: 4 kB",
        },
    )
    poll = stepper()
    metrics = poll()
    assert (metrics("accel_host_memory_total_bytes"), metrics("accel_host_memory_available_bytes")) == (
        8192,
        4096,
    )
    tree.write(root / "proc", {"stat": "cpu  200 0 50 9000 299 0 0 0 0 0", "meminfo": "garbage"})
    metrics = poll()
    assert metrics.by("mode", "accel_host_cpu_seconds_total").items() >= {("user", 2), ("iowait", 3)}
    assert metrics("accel_host_memory_total_bytes") is None


def test_every_column_of_the_hosts_cpu_line_is_read(root, stepper):
    tree.write(root, {"proc/stat": "cpu  100 200 300 400 500 600 700 800 900 0\ncpu0 1 1 1 1 1 1 1 1 1 0"})
    modes = ["user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal"]
    assert stepper()().by("mode", "accel_host_cpu_seconds_total") == dict(
        zip(modes, range(1, 9), strict=True)
    )
