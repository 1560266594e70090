"""The systemd unit, and the real kernel beneath it."""

import ssl

from tests.node.conftest import (
    BAD_TLP,
    DATA_LINK_PROTOCOL,
    A,
    B,
    configure,
    findings,
    inject,
    patiently,
    scraped,
)
from tests.support.running import get


def test_it_starts_reloads_at_once_and_stops(node, unit):
    configure(node, "labels: {rack: one}")
    node("systemctl enable --now accel-exporter; systemctl reload accel-exporter")
    assert get(f"{unit.url}/-/ready")[0] == 200
    assert scraped(unit).by("device", "accel_power_watts", rack="one") == {A: 100, B: 100}
    node("echo 'labels: {rack: two}' > /etc/accel-exporter/config.yaml; systemctl reload accel-exporter")
    scraped(unit, lambda metrics: metrics("accel_node_health", rack="two", level="healthy"))
    node("systemctl stop accel-exporter")
    assert node("systemctl show accel-exporter -P Result -P NRestarts").split() == ["success", "0"]


def test_a_bad_configuration_fails_the_start_with_its_cause(node, unit):
    configure(node, "poll: {intervall: 5s}")
    assert node("systemctl start accel-exporter || echo status $?").endswith("status 1")
    assert "poll.intervall: unknown key" in node("systemctl status --full accel-exporter", check=False)


def test_tls_works_with_a_key_that_only_root_can_read(node, unit, certificate, tmp_path):
    configure(node, "{}", "tls.conf")
    (tmp_path / "web.yaml").write_text("tls_server_config: {cert_file: server.crt, key_file: server.key}")
    for name in ("web.yaml", "server.crt", "server.key"):
        node.write(f"/etc/accel-exporter/{name}", (tmp_path / name).read_text(), 600)
    node("systemctl start accel-exporter")
    trust = ssl.create_default_context(cafile=tmp_path / "ca.crt")
    assert b"accel_power_watts" in get(f"https://127.0.0.1:{unit.port}/metrics", context=trust)[2]


def test_the_kernels_log_gives_findings_and_a_programs_line_does_not(node, unit):
    node("systemctl start accel-exporter")
    line = "ring gfx_0.0.0 timeout, signaled seq=5, emitted seq=7"
    node(f"echo '<3>amdgpu {B}: amdgpu: {line}' > /dev/kmsg; echo '{line}' > /sys/bus/pci/devices/{A}/log")
    assert findings(scraped(unit, findings)) == {(A, "ring_timeout")}
    node(f"echo 'Ring gfx_0.0.0 reset succeeded' > /sys/bus/pci/devices/{A}/log")
    scraped(unit, lambda metrics: not findings(metrics))


def test_a_service_is_known_by_its_cgroup(node, unit):
    """With the capabilities that the manual gives for other users' processes."""
    capabilities = "CAP_SYS_PTRACE CAP_DAC_READ_SEARCH"
    drop_in = f"[Service]\nAmbientCapabilities={capabilities}\nCapabilityBoundingSet={capabilities}"
    node.write("/etc/systemd/system/accel-exporter.service.d/processes.conf", drop_in)
    node("systemd-run --unit trainer --uid nobody sh -c 'exec sleep 900 < /dev/dri/renderD128'")
    node("systemctl daemon-reload; systemctl start accel-exporter")
    metrics = scraped(unit, lambda metrics: metrics.find("accel_workload_memory_used_bytes"))
    assert metrics("accel_workload_memory_used_bytes", unit="trainer.service") == 4096 << 10
    node("systemctl stop trainer")


def test_pcie_errors_are_counted_a_fatal_one_outlasts_a_restart_and_a_reboot_ends_it(node, unit):
    node("systemctl enable --now accel-exporter")
    inject(node, B, corrected=BAD_TLP)
    inject(node, A, uncorrected=DATA_LINK_PROTOCOL)
    scraped(
        unit, lambda metrics: metrics("accel_pcie_aer_errors_total", device=B, severity="correctable") == 1
    )
    assert findings(scraped(unit, findings)) == {(A, "pcie_fatal")}
    node("systemctl restart accel-exporter")
    assert node("accel-exporter health || echo status $?").endswith("status 1")
    assert findings(scraped(unit)) == {(A, "pcie_fatal")}
    node.reboot()
    # It is unknown until the kernel's log has been read, which on this slow guest takes more than the first poll.
    patiently(lambda: node("accel-exporter health", check=False).startswith("healthy: 2 devices"))


def test_an_unplugged_card_is_lost_then_missing_and_can_be_cleared(node, unit):
    node("systemctl start accel-exporter")
    node.qemu("device_del card2")
    try:
        assert findings(scraped(unit, findings)) == {(B, "lost")}
        node("systemctl restart accel-exporter")
        assert findings(scraped(unit, findings)) == {(B, "lost")}
        node(f"accel-exporter health --clear {B}")
        assert scraped(unit, lambda metrics: not findings(metrics)).by("device", "accel_device_up") == {A: 1}
    finally:
        node.qemu("device_add e1000e,id=card2,bus=card2-port,romfile=")
        patiently(lambda: B in node("ls /sys/bus/pci/drivers/amdgpu"))


def test_the_timer_collects_a_jobs_hours_into_a_ledger_that_root_reports_from(node, unit):
    node.write("/etc/accel-exporter/usage-token", "secret", 640)
    node("chgrp accel-secrets /etc/accel-exporter/usage-token")
    configure(node, "{}", "usage.conf")
    record = f"printf 'account=physics\\nvisible={A}\\nstart=%s\\n' $(date +%s) > /run/accel-exporter/jobs/7"
    node(f"mkdir -p /run/accel-exporter/jobs; {record}; systemctl start accel-exporter")
    try:
        scraped(unit, lambda metrics: metrics.find("accel_workload_energy_joules_total", slurm_job="7"))
        patiently(lambda: "physics" in node("accel-exporter report", check=False))
        node("systemctl enable --now accel-exporter-collect.timer; systemctl start accel-exporter-collect")
        assert "physics" in node(
            "accel-exporter report --ledger /var/lib/accel-exporter-ledger/ledger.db --by account"
        )
    finally:
        node(
            "systemctl disable --now accel-exporter-collect.timer;"
            " rm -rf /run/accel-exporter /var/lib/{,private/}accel-exporter-ledger",
            check=False,
        )
