# The folder on this machine that has the deb and rpm files. Each host gets the one of its kind and architecture.
accel_exporter_packages: "{{ role_path }}/../../../../dist"
accel_exporter_version: 0.4.0

# The number of devices that a node must have, such as 8 or {nvidia: 8, ports: 8}. It becomes `health.expect`.
accel_exporter_expect: ""
# The rest of the configuration file; config/example.yaml has the keys.
accel_exporter_config: {}

# Who has this token may read past jobs. It is made at the first run, and kept beside the inventory.
accel_exporter_usage_token: "{{ lookup('ansible.builtin.password', inventory_dir ~ '/accel-usage-token length=43 chars=ascii_letters,digits') }}"

# Where the Slurm scripts go, on the hosts that have its parent folder. "" copies none.
accel_exporter_slurm_folder: /etc/slurm/accel
# Also copy health-check.sh. The epilog then drains a node that has failed, until you remove that file.
accel_exporter_slurm_drains: false

# How the monitor reaches a node. By default it is the node's ansible_host, or else its name, with port 9455.
# accel_exporter_address: gpu01.ib:9455

# The role adds a job and its rules to this file, if it exists. "" leaves Prometheus' configuration alone.
accel_exporter_prometheus_config: /etc/prometheus/prometheus.yml
accel_exporter_prometheus_url: http://localhost:9090
# The role adds the dashboards and a data source here, if the folder exists.
accel_exporter_grafana_provisioning: /etc/grafana/provisioning
